"""The ways for `DistributedOptimizer` to leave lockstep. docs/stragglers.md explains them."""

import math
import numbers
import operator
import os
from dataclasses import KW_ONLY, dataclass

from psrt import config
from psrt.errors import SetupError
from psrt.torch._runtime import sessions


def _count(pace: object, field: str) -> None:
    value = getattr(pace, field)
    if not hasattr(value, "__index__") or value < 1:
        raise ValueError(f"{type(pace).__name__}'s {field} is {value!r}, but must be a whole number from 1")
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
    """DiLoCo: after `steps` steps alone, the workers' mean change takes one step of SGD with Nesterov momentum."""

    steps: int
    _: KW_ONLY
    lr: float = 0.7
    momentum: float = 0.9

    def __post_init__(self) -> None:
        _count(self, "steps")
        _amount(self, "lr")
        _amount(self, "momentum", 1)


Pace = FirstK | Async | LocalSteps


def async_by_default() -> bool:
    """Does not join the job, so that a wrapper can check its arguments first."""
    sessions.install_exit_hooks()
    return config.parse(os.environ).asynchronous


def refuse_async(wrapper: str) -> None:
    if async_by_default():
        raise SetupError(
            f"BYTEPS_ENABLE_ASYNC is set, but {wrapper} averages gradients in lockstep, and asynchronous training "
            "exchanges weights after each step: use DistributedOptimizer, or unset the variable"
        )
