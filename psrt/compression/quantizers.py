"""A few bits for every element, with scales for each block."""

from psrt._native import Format, Kind
from psrt.compression.codec import Codec, power_of_two, switch, whole


class Rotate(Codec):
    name = "rotate"
    settings = {
        "bits": whole(2, 1, 4),
        "block": power_of_two(256, 32, 4096),
        "passes": whole(1, 1, 2),
        "seed": whole(0, 0, 2**63 - 1),
    }

    def format(self, row_width: int) -> Format:
        values = self.values
        return Format(Kind.rotate, values["block"], values["bits"], values["passes"], row_width=row_width)


class OneBit(Codec):
    name = "onebit"
    settings = {"block": power_of_two(256, 8, 4096), "feedback": switch(True)}

    def format(self, row_width: int) -> Format:
        return Format(Kind.onebit, self.values["block"], row_width=row_width)
