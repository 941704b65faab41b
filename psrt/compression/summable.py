"""Codecs whose payloads a server simply adds. Each takes two rounds, under one name."""

import math

from psrt._native import Format, Kind
from psrt.compression.codec import DENSE, WARM_START, Codec, Use
from psrt.compression.settings import power_of_two, whole

MAX_SUMMED_RANKS = 1 << 16


class _Summable(Codec):
    per_rank = True
    serves_as_downlink = takes_downlink = False

    def drops_values(self, downlink: bool) -> bool:
        return not downlink


class Thc(_Summable):
    name = "thc"
    advice = "servers add integers, and the way back adds no error but is wider"
    settings = {"bits": whole(4, 1, 8), "block": power_of_two(2048, 32, 4096)}

    def format(self, use: Use, decodes_sum: bool = False) -> Format:
        block, bits, ranks = self.values["block"], self.values["bits"], MAX_SUMMED_RANKS if use.downlink else 1
        return Format(Kind.grid, block, bits, keep=ranks, row_width=use.row_width, rescaled=decodes_sum)

    def objection_to_feedback(self) -> str:
        return "a machine's residual could leave the range that all ranks have agreed on; it is unbiased without"

    @property
    def unbiased(self) -> bool:
        return True


class PowerSgd(_Summable):
    name = "powersgd"
    advice = "under 1 bit on large matrices; two round trips a step"
    settings = {"rank": whole(4, 1, 1024)}
    feedback_by_default = True

    def format(self, use: Use) -> None:
        return None

    def matrix(self, shape: tuple[int, ...]) -> tuple[int, int, int] | None:
        """Rows, columns and rank; None if the factors would be no smaller."""
        rows, columns, rank = math.prod(shape[:1]), math.prod(shape[1:]), self.values["rank"]
        return (rows, columns, rank) if rank * (rows + columns) < rows * columns else None

    def state_lengths(self, shape: tuple[int, ...], phase: int) -> dict[str, int]:
        if phase == DENSE or not (matrix := self.matrix(shape)):
            return super().state_lengths(shape, DENSE)
        return {**super().state_lengths(shape, phase), WARM_START: matrix[2] * matrix[1]}
