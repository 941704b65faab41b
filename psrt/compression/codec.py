"""What a codec is: a name, checked settings, a payload format for each direction, and the state that it keeps."""

import bisect
import functools
import math
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from psrt._native import Format
from psrt.compression.settings import COMMON, Setting

# The phases of a warm-up. A codec numbers any of its own from 1.
STEADY, DENSE = 0, -1

RESIDUAL, MOMENTUM, WARM_START = "residual", "momentum", "warm_start"
SLOTS = (RESIDUAL, MOMENTUM, WARM_START)  # in the core's order


class Use(NamedTuple):
    """One direction of one tensor."""

    dtype: str
    shape: tuple[int, ...]
    phase: int
    feedback: bool
    downlink: bool

    @property
    def row_width(self) -> int:
        """Leading dimensions of 1, as in a table of positions, are passed over."""
        rows = next((axis for axis, length in enumerate(self.shape[:-1]) if length != 1), len(self.shape) - 2)
        return math.prod(self.shape[rows + 1 :]) if len(self.shape) > 1 else 0


class Codec:
    name: ClassVar[str]
    advice: ClassVar[str] = ""
    settings: ClassVar[Mapping[str, Setting]] = {}  # beyond the common ones, whose defaults it may also change
    feedback_by_default: ClassVar[bool] = False
    default_downlink: ClassVar[str] = "same"
    serves_as_downlink: ClassVar[bool] = True
    takes_downlink: ClassVar[bool] = True
    per_rank: ClassVar[bool] = False  # it takes several rounds, so each rank keeps its own state, not each machine
    clears_sent_momentum: ClassVar[bool] = False
    only_for_means: ClassVar[bool] = False
    votes: ClassVar[bool] = False  # the result is the majority's sign, not a mean

    def __init__(self, given: Mapping[str, Any], downlink: "Codec | None" = None) -> None:
        """Raises ValueError for settings that are sound alone but not together."""
        known = self.known_settings()
        self.values: dict[str, Any] = {key: given.get(key, setting.default) for key, setting in known.items()}
        self.downlink = downlink or self
        self.check(given)
        self.worker_feedback, self.server_feedback = self._sides(self.values["feedback"])
        if (self.worker_feedback, self.server_feedback) == self._sides("auto"):
            self.values["feedback"] = "auto"
        self._check_feedback()
        # Canonical, so that ranks that spell one codec differently still agree.
        self.changed = {key: value for key, value in self.values.items() if value != known[key].default}
        named = downlink.name if downlink else "same"
        if named != self.default_downlink or (downlink and downlink.changed):
            self.changed["downlink"] = named
            self.changed |= {f"downlink.{key}": value for key, value in downlink.changed.items()} if downlink else {}
        self.spec = spec_of(self.name, self.changed)

    @classmethod
    def known_settings(cls) -> Mapping[str, Setting]:
        return {**cls.settings, **{key: setting for key, setting in COMMON.items() if key not in cls.settings}}

    def check(self, given: Mapping[str, Any]) -> None:
        """Raises ValueError with the reason."""

    def format(self, use: Use) -> Format | None:
        """None for values that travel in the tensor's own dtype."""
        raise NotImplementedError

    def drops_values(self, downlink: bool) -> bool:
        """Whether that direction's sender would have anything to feed back."""
        return True

    def objection_to_feedback(self) -> str | None:
        """Feedback needs an error smaller than the input, or the residual grows without bound."""
        return None

    def objection_to_relays(self) -> str | None:
        """Their receivers add up what each sender has encoded, without a server's help."""
        if self.stateful or self.values["clip"]:
            return f"{self.spec} has feedback, momentum or clipping, which need a sender's whole gradient"
        if self.per_rank or self.only_for_means or self.votes:
            return f"{self.name} needs a server to combine the senders' payloads"
        return None

    @property
    def unbiased(self) -> bool:
        return False

    @property
    def gain(self) -> float:
        return float(self.values["gamma"])

    def phase(self, step: int) -> int:
        return DENSE if step < self.values["dense_warmup"] else STEADY

    @functools.cached_property
    def warm_up(self) -> list[tuple[int, int]]:
        """The phases before the steady one: the step at which each ends, and its number."""
        phases, step = [], 0
        while (phase := self.phase(step)) != STEADY:
            later = range(step, 1 << 62)
            step += bisect.bisect(later, False, key=lambda other: self.phase(other) != phase)
            phases.append((step, phase))
        return phases

    def state_lengths(self, shape: tuple[int, ...], phase: int) -> dict[str, int]:
        """The fp32 arrays that a worker's round leaves."""
        slots = [RESIDUAL] * (self.worker_feedback and phase != DENSE) + [MOMENTUM] * bool(self.values["momentum"])
        return dict.fromkeys(slots, math.prod(shape))

    @property
    def feedback(self) -> bool:
        return self.worker_feedback or self.server_feedback

    @property
    def stateful(self) -> bool:
        return self.feedback or bool(self.values["momentum"]) or self.gain != 1

    @property
    def exact_spec(self) -> str:
        """For tensors that are not worth compressing. Momentum and clipping are part of the training, so they stay."""
        values = {**self.values, "gamma": self.gain}
        keys = ["gamma", "momentum", *["nesterov"] * bool(values["momentum"]), "clip"]
        return spec_of("none", {key: values[key] for key in keys if values[key] != COMMON[key].default})

    def takes_state_of(self, other: "Codec") -> bool:
        """A residual does not depend on `passes`, whose default earlier releases had otherwise."""
        own, others = ({k: v for k, v in c.changed.items() if not k.endswith("passes")} for c in (self, other))
        return (self.name, own) == (other.name, others)

    def _sides(self, feedback: str) -> tuple[bool, bool]:
        def on(side: str, codec: Codec) -> bool:
            wanted = feedback in ("1", side) or (feedback == "auto" and codec.feedback_by_default)
            return wanted and codec.drops_values(downlink=side == "server")

        return on("worker", self), on("server", self.downlink)

    def _check_feedback(self) -> None:
        for used, codec, side in (
            (self.worker_feedback, self, "workers"),
            (self.server_feedback, self.downlink, "servers"),
        ):
            if used and (objection := codec.objection_to_feedback()):
                raise ValueError(f"error feedback on the {side} is unsound with {codec.name}: {objection}")
        if self.values["beta"] != 1 and not self.worker_feedback:
            raise ValueError("beta weighs the workers' residual, so it needs feedback there")


def spec_of(name: str, settings: Mapping[str, Any]) -> str:
    return f"{name}:{','.join(f'{key}={value}' for key, value in settings.items())}" if settings else name
