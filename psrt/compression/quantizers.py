"""A few bits for every element, with a scale for each block."""

import math
from collections.abc import Mapping
from typing import Any

from psrt._native import Format, Kind, Norm
from psrt.compression.codec import Codec, Use
from psrt.compression.settings import one_of, power_of_two, whole

_LLOYD_MAX_DISTORTIONS = 0.3634, 0.1175, 0.03454, 0.009497  # of a unit Gaussian, at 1 to 4 bits


def _objection_to_noise(variance: float) -> str | None:
    """`variance` bounds the squared error of stochastic rounding, over the block's squared norm."""
    if variance < 1:
        return None
    return f"its error can be {math.sqrt(variance):.2g} times the input, so the residual would grow"


class Rotate(Codec):
    name = "rotate"
    advice = "start here: close to dense training at 2 bits, and it keeps no state"
    settings = {"bits": whole(2, 1, 4), "block": power_of_two(256, 32, 4096), "passes": whole(2, 1, 2)}

    def format(self, use: Use) -> Format:
        values = self.values
        return Format(Kind.rotate, values["block"], values["bits"], values["passes"], row_width=use.row_width)

    @property
    def unbiased(self) -> bool:
        return True

    @property
    def added_energy(self) -> float:
        """The noise's, over the input's."""
        distortion = _LLOYD_MAX_DISTORTIONS[self.values["bits"] - 1]
        return float(distortion / (1 - distortion))


class Quant(Codec):
    name = "quant"
    advice = "very close to dense at 4 bits, and zeros stay zero"
    settings = {
        "bits": whole(4, 2, 8),
        "block": power_of_two(256, 8, 4096),
        "rounding": one_of("auto", "nearest", "stochastic"),
    }

    @property
    def _levels(self) -> int:
        return int(2 ** (self.values["bits"] - 1) - 1)

    def _stochastic(self, feedback: bool) -> bool:
        return self.values["rounding"] in ("stochastic", *["auto"] * (not feedback))

    def format(self, use: Use) -> Format:
        return Format(Kind.levels, self.values["block"], levels=self._levels, stochastic=self._stochastic(use.feedback))

    def objection_to_feedback(self) -> str | None:
        variance = min(self.values["block"] / (2 * self._levels) ** 2, math.sqrt(self.values["block"]) / self._levels)
        return _objection_to_noise(variance) if self._stochastic(feedback=True) else None

    @property
    def unbiased(self) -> bool:
        return self._stochastic(self.feedback)


class Qsgd(Codec):
    name = "qsgd"
    advice = "as dense at 8 bits; below that, quant and rotate lose less"
    settings = {
        "levels": whole(127, 1, 32767),
        "block": power_of_two(128, 8, 4096),
        "norm": one_of("l2", "max"),
        "partition": one_of("linear", "natural"),
    }

    def check(self, given: Mapping[str, Any]) -> None:
        if self.values["partition"] == "natural" and self.values["levels"] > 127:
            raise ValueError("fp32 has room for at most 127 levels that are powers of two")

    def format(self, use: Use) -> Format:
        values = self.values
        norm, geometric = Norm[values["norm"]], values["partition"] == "natural"
        return Format(
            Kind.levels, values["block"], levels=values["levels"], norm=norm, geometric=geometric, stochastic=True
        )

    def objection_to_feedback(self) -> str | None:
        natural, levels = self.values["partition"] == "natural", self.values["levels"]
        spread = math.sqrt(self.values["block"]) / (2 ** (levels - 1) if natural else levels)
        return _objection_to_noise(min(spread**2 / 4, spread) + natural / 8)

    @property
    def unbiased(self) -> bool:
        return True


class Dithering(Qsgd):
    name = "dithering"
    advice = "BytePS's qsgd, scaled by the largest magnitude; as dense at 8 bits"
    settings = {**Qsgd.settings, "norm": one_of("max", "l2")}


class TernGrad(Codec):
    name = "terngrad"
    advice = "2 bits; rotate loses less at the same size"
    settings = {"block": power_of_two(512, 8, 4096)}

    def format(self, use: Use) -> Format:
        return Format(Kind.levels, self.values["block"], levels=1, norm=Norm.clipped, stochastic=True)

    def objection_to_feedback(self) -> str:
        return "its error can exceed the input, so the residual would grow"


class Natural(Codec):
    name = "natural"
    advice = "8 bits, with the same relative error at every magnitude"

    def format(self, use: Use) -> Format:
        return Format(Kind.levels, 1024, levels=127, norm=Norm.power_of_two, geometric=True, stochastic=True)

    @property
    def unbiased(self) -> bool:
        return True
