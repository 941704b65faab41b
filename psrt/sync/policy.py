"""The ways to leave lockstep. docs/local-steps.md and docs/stragglers.md explain them."""

import math
import numbers
import operator
from dataclasses import KW_ONLY, dataclass


def _count(pace: object, field: str, least: int = 1) -> None:
    value = getattr(pace, field)
    if not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{type(pace).__name__}'s {field} is {value!r}, but must be a whole number from {least}")
    object.__setattr__(pace, field, operator.index(value))


def _amount(pace: object, field: str, limit: float = math.inf) -> None:
    value = getattr(pace, field)
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < limit:
        below = f" and below {limit:g}" if limit < math.inf else ""
        raise ValueError(f"{type(pace).__name__}'s {field} is {value!r}, but must be a number from 0{below}")
    object.__setattr__(pace, field, float(value))


@dataclass(frozen=True)
class FirstK:
    """A round closes at `k` gradients, or `deadline` seconds after its first, and every worker applies it.

    No round opens while a worker has `staleness` rounds still to apply.
    """

    k: int
    deadline: float | None = None
    _: KW_ONLY
    staleness: int = 8

    def __post_init__(self) -> None:
        _count(self, "k")
        _count(self, "staleness")
        if self.deadline is not None:
            _amount(self, "deadline")


@dataclass(frozen=True, kw_only=True)
class Async:
    """Each worker steps alone, adds its change to the weights that the servers hold, and takes those.

    The others wait while a worker's weights are `staleness` changes old; by default, 8 for each rank.
    """

    staleness: int | None = None

    def __post_init__(self) -> None:
        if self.staleness is not None:
            _count(self, "staleness")


@dataclass(frozen=True)
class LocalSteps:
    """After `steps` steps alone, the workers average their changes. With `lr` and `momentum` it is DiLoCo.

    The model travels in `fragments` that take turns, and training goes on for `delay` steps while one is under way.
    With a `quorum`, a round waits for that many workers, and then for `grace` seconds.
    """

    steps: int
    _: KW_ONLY
    lr: float = 1.0
    momentum: float = 0.0
    fragments: int = 1
    delay: int = 0
    quorum: int | None = None
    grace: float = 0.0

    def __post_init__(self) -> None:
        _count(self, "steps")
        _amount(self, "lr")
        _amount(self, "momentum", 1)
        _count(self, "fragments")
        _count(self, "delay", 0)
        _amount(self, "grace")
        if self.quorum is not None:
            _count(self, "quorum")
        elif self.grace:
            raise ValueError("LocalSteps's grace starts when a quorum is ready, so it needs quorum= too")
        if self.delay > self.steps:
            raise ValueError(
                f"LocalSteps's delay is {self.delay}, but must be at most its {self.steps} steps, "
                "since a fragment has to be back before it leaves again"
            )


Pace = FirstK | Async | LocalSteps
