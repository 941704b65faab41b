"""Every value as a float: in the tensor's own dtype, in 16 bits, or without the runs that are zero."""

from psrt._native import Format, Kind
from psrt.compression.codec import Codec, Use
from psrt.compression.settings import power_of_two


class Uncompressed(Codec):
    name = "none"
    advice = "exact; use it where the network keeps up"

    def format(self, use: Use) -> Format | None:
        return None

    def drops_values(self, downlink: bool) -> bool:
        return False


class Half(Codec):
    name = "fp16"
    advice = "halves the bytes at no cost in loss; overflows above 65,504"

    def format(self, use: Use) -> Format:
        return Format(Kind.float16)


class BrainFloat(Codec):
    name = "bf16"
    advice = "as fp16, with fp32's range and fewer digits"

    def format(self, use: Use) -> Format:
        return Format(Kind.bfloat16)


class NonzeroBlocks(Uncompressed):
    name = "sparse"
    advice = "exact; for embedding gradients, most of whose rows are zero"
    settings = {"block": power_of_two(64, 8, 4096)}

    def format(self, use: Use) -> Format | None:
        return None if use.dtype == "float64" else Format(Kind.blocks, 4096, keep=self.values["block"])
