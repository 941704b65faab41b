"""A few elements of each block, with their indices."""

from collections.abc import Mapping

from psrt._native import Format, Kind
from psrt.compression.codec import Codec, fraction, power_of_two, switch, whole


class TopK(Codec):
    name = "topk"
    settings = {
        "ratio": fraction(0.01),
        "k": whole(None, 1, 65536),
        "block": power_of_two(4096, 8, 65536),
        "feedback": switch(True),
    }

    def __init__(self, given: Mapping[str, int | float]) -> None:
        super().__init__(given)
        if "k" in given and "ratio" in given:
            raise ValueError("give ratio or k, not both")
        block = self.values["block"]
        self._keep = self.values["k"] or max(1, round(self.values["ratio"] * block))
        if self._keep > block:
            raise ValueError(f"k counts the elements kept in each block, so it cannot exceed block={block}")

    def format(self, row_width: int) -> Format:
        return Format(Kind.topk, self.values["block"], keep=self._keep)
