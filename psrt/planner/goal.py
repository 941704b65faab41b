"""What `auto` may use and how it weighs speed against error: `auto:slack=5%,codec=topk:ratio=0.001`."""

import math
import re
from dataclasses import dataclass, replace

from psrt.compression.settings import Setting, read_real
from psrt.compression.spec import parse_spec
from psrt.errors import SetupError

# Those that trained as well as dense gradients in benchmarks/convergence.py, mildest first. None keeps state.
# fp16 is left out for bf16, which has the same size and cannot overflow or flush a small gradient to zero.
SAFE_CODECS = ("bf16", "quant:bits=8", "rotate:bits=4", "rotate:bits=3", "rotate")
# By the fewest bits that an optimizer bears. One that normalises its update, as Muon does, amplifies noise, and psrt
# can take that out only of Adam. The way up gets the fewer bits, since its noise partly averages out.
CODECS_BY_BITS = {
    4: SAFE_CODECS[:3],
    2: SAFE_CODECS,
    1: (*SAFE_CODECS, "rotate:bits=1,downlink=rotate", "rotate:bits=1"),
}
# Extra steps to a loss, for each unit of error. It is a rough fit to uncorrected runs, so on the safe side.
STEPS_PER_ERROR = 0.15

_SETTINGS = {
    "error": Setting(math.inf, read_real, lambda x: x >= 0, "a number from 0 up, such as 0.02"),
    "slack": Setting(0.03, read_real, lambda x: 0 <= x <= 1, "a fraction from 0 to 1, such as 5%"),
}


@dataclass(frozen=True)
class Goal:
    codecs: tuple[str, ...] = SAFE_CODECS
    error: float = _SETTINGS["error"].default  # the most for the mean over all elements of `CodecFacts.error`
    slack: float = _SETTINGS["slack"].default  # how much later than the best a milder plan may reach a loss

    def down_to(self, bits: int, machines: int = 0) -> "Goal":
        """Between two machines the way down has no bits of its own."""
        codecs = tuple(spec for spec in CODECS_BY_BITS[bits] if machines != 2 or "downlink" not in spec)
        return replace(self, codecs=codecs) if self.codecs == SAFE_CODECS else self


def is_auto(text: str) -> bool:
    return text.partition(":")[0].strip().lower() == "auto"


def parse_goal(text: str, source: str = "compression") -> Goal:
    """Settings that follow `codec=` and are not auto's own are the codec's."""
    given: dict[str, str] = {}
    for item in filter(str.strip, text.lower().partition(":")[2].split(",")):
        key, _, value = (part.strip() for part in item.partition("="))
        if key in given:
            raise SetupError(f"{source}={text!r}: {key} is given twice")
        if key == "codec" or key in _SETTINGS:
            given[key] = value
        elif "codec" in given:
            given["codec"] += f"{',' if ':' in given['codec'] else ':'}{item}"
        else:
            raise SetupError(f"{source}={text!r}: auto has no setting {key!r}; its settings are codec, error, slack")
    numbers = {}
    for key in given.keys() & _SETTINGS.keys():
        try:
            numbers[key] = _SETTINGS[key].parse(given[key])
        except ValueError as expected:
            raise SetupError(f"{source}={text!r}: {key} is {given[key]!r}, but must be {expected}") from None
    return Goal(_codecs(given["codec"], source) if "codec" in given else SAFE_CODECS, **numbers)


def _codecs(spec: str, source: str) -> tuple[str, ...]:
    if not spec:
        raise SetupError(f"{source}: auto's codec needs a value, as in auto:codec=topk")
    codec = parse_spec(spec, f"{source}: auto:codec")
    if codec.exact_spec != "none":
        raise SetupError(
            f"{source}: auto cannot use {codec.spec}, whose momentum, gain or clipping is part of the training "
            "and would reach only some tensors and steps"
        )
    if ":" in spec:
        return (codec.spec,)
    return tuple(safe for safe in SAFE_CODECS if re.match(rf"{re.escape(codec.name)}\b", safe)) or (codec.spec,)
