"""One bit for every element."""

from psrt._native import Format, Kind
from psrt.compression.codec import Codec, Use
from psrt.compression.settings import momentum, power_of_two, switch


class OneBit(Codec):
    name = "onebit"
    advice = "1 bit with feedback; rotate:bits=1 loses less"
    settings = {"block": power_of_two(256, 8, 4096)}
    feedback_by_default = True
    _kind = Kind.onebit

    def format(self, use: Use) -> Format:
        return Format(self._kind, self.values["block"], row_width=use.row_width)


class EfSignSgd(OneBit):
    name = "efsignsgd"
    advice = "as onebit, with one scale for a block in place of two"
    _kind = Kind.sign


class SignSgd(Codec):
    name = "signsgd"
    advice = "a majority vote, so gradients are ±1: use plain SGD at about 1e-3"
    serves_as_downlink = False
    votes = True

    def format(self, use: Use) -> Format:
        return Format(Kind.vote, 4096, row_width=use.row_width)

    def objection_to_feedback(self) -> str:
        return "±1 has nothing to do with the input's size, so the residual would grow; efsignsgd scales it"


class Signum(SignSgd):
    name = "signum"
    advice = "a vote on the signs of a momentum: use plain SGD at about 3e-4"
    settings = {"momentum": momentum(0.9), "nesterov": switch(False)}

    @property
    def gain(self) -> float:
        """A moving average, so that tensors that stay exact keep their gradients' size."""
        return round(super().gain * (1 - float(self.values["momentum"])), 12)
