"""Dense payloads: the tensor's own dtype, or a 16-bit cast."""

from psrt._native import Format, Kind
from psrt.compression.codec import Codec


class Uncompressed(Codec):
    name = "none"

    def format(self, row_width: int) -> None:
        return None


class Half(Codec):
    name = "fp16"

    def format(self, row_width: int) -> Format:
        return Format(Kind.float16)


class BrainFloat(Codec):
    name = "bf16"

    def format(self, row_width: int) -> Format:
        return Format(Kind.bfloat16)
