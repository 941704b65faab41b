"""A few elements of each block."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from psrt._native import Format, Kind
from psrt.compression.codec import DENSE, STEADY, Codec, Use
from psrt.compression.settings import COMMON, Setting, fraction, positive, power_of_two, switch, whole

_VALUES = Setting(32, int, lambda bits: 2 <= bits <= 8 or bits in (16, 32), "the bits of a value: 2 to 8, 16 or 32")
_RAMP_PHASES, _RAMP_START = 4, 0.25


class TopK(Codec):
    name = "topk"
    advice = "very few bytes, but far more steps under Adam"
    settings = {
        "ratio": fraction(0.01),
        "k": whole(None, 1, 65536),
        "total": whole(None, 1, 2**40),
        "block": power_of_two(4096, 8, 65536),
        "values": _VALUES,
    }
    feedback_by_default = True
    _kind = Kind.topk

    def check(self, given: Mapping[str, Any]) -> None:
        if len(both := [key for key in ("ratio", "k", "total") if key in given]) > 1:
            raise ValueError(f"give {both[0]} or {both[1]}, not both")
        if (self.values["k"] or 0) > (block := self.values["block"]):
            raise ValueError(f"k counts the elements kept in each block, so it cannot exceed block={block}")

    def _keep(self, use: Use) -> int:
        values, block = self.values, self.values["block"]
        share = min(1, values["total"] / max(1, math.prod(use.shape))) if values["total"] else values["ratio"]
        return int(values["k"] or max(1, round(share * block)))

    def format(self, use: Use) -> Format:
        values = self.values
        options = {"stochastic": not use.feedback, "rescaled": bool(values.get("rescale"))}
        return Format(self._kind, values["block"], values["values"], keep=self._keep(use), **options)  # type: ignore[arg-type]


class Dgc(TopK):
    name = "dgc"
    advice = "topk with a warm-up; with plain SGD, add momentum=0.9"
    settings = {**TopK.settings, "warmup": whole(100, 0, 2**40), "nesterov": switch(False)}
    clears_sent_momentum = True
    serves_as_downlink = False

    def phase(self, step: int) -> int:
        into_ramp, length = step - self.values["dense_warmup"], self.values["warmup"]
        return DENSE if into_ramp < 0 else 1 + into_ramp * _RAMP_PHASES // length if into_ramp < length else STEADY

    def _keep(self, use: Use) -> int:
        last, first = super()._keep(use), _RAMP_START * self.values["block"]
        if use.phase == STEADY or last >= first:
            return last
        return round(first * (last / first) ** ((use.phase - 1) / _RAMP_PHASES))


class RandomK(TopK):
    name = "randomk"
    advice = "no indices and the cheapest server, but slow to converge"
    settings = {**TopK.settings, "ratio": fraction(0.1), "rescale": switch(False)}
    serves_as_downlink = False
    _kind = Kind.randomk

    def drops_values(self, downlink: bool) -> bool:
        """Rescaling stands in for feedback, unless the user insists."""
        return not downlink and not (self.values["rescale"] and self.values["feedback"] == "auto")

    def objection_to_feedback(self) -> str | None:
        return (
            "rescaling makes its error larger than the input, so the residual would grow"
            if self.values["rescale"]
            else None
        )

    @property
    def unbiased(self) -> bool:
        return bool(self.values["rescale"])


class Threshold(Codec):
    name = "threshold"
    advice = "its size depends on your gradients' scale, so tune it for each model"
    settings = {"threshold": positive(0.01), "values": _VALUES}
    feedback_by_default = True
    default_downlink = "union"

    def format(self, use: Use) -> Format:
        values = self.values
        return Format(
            Kind.threshold, 4096, values["values"], stochastic=not use.feedback, threshold=values["threshold"]
        )


class Union(Codec):
    """Only a downlink: every element of the mean that is not zero."""

    name = "union"
    settings = {"values": _VALUES}
    block = 4096  # the uplink's, so that a server can merge entries

    def format(self, use: Use) -> Format:
        return Format(Kind.threshold, self.block, self.values["values"], stochastic=not use.feedback)

    def drops_values(self, downlink: bool) -> bool:
        return bool(self.values["values"] < 32)


class OverSenders(Union):
    """SparseLoCo's downlink: each place is the mean over those who sent it."""

    name = "senders"

    def format(self, use: Use) -> Format:
        return Format(Kind.threshold, self.block, 8, stochastic=True, rescaled=True)

    def drops_values(self, downlink: bool) -> bool:
        return False


class SparseLoCo(TopK):
    name = "sparseloco"
    advice = "for LocalSteps(30), on long runs"
    settings = {
        **TopK.settings,
        "ratio": fraction(1 / 64),
        "values": dataclasses.replace(_VALUES, default=2),
        "beta": fraction(0.95),
        "clip": dataclasses.replace(COMMON["clip"], default="median"),
    }
    serves_as_downlink = takes_downlink = False
    only_for_means = True

    def __init__(self, given: Mapping[str, Any], downlink: Codec | None = None) -> None:
        super().__init__(given, None)
        self.downlink = OverSenders({})
        self.downlink.block = self.values["block"]

    def drops_values(self, downlink: bool) -> bool:
        return not downlink
