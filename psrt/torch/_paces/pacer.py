"""What the paces have in common."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, TypeVar

import torch

from psrt.compression.codec import Codec
from psrt.compression.signs import SignSgd
from psrt.compression.sparsifiers import SparseLoCo
from psrt.errors import SetupError
from psrt.log import logger
from psrt.sync.policy import Pace
from psrt.torch import _compat
from psrt.torch._paces.outer_weights import wide_dtype
from psrt.torch._replica.choice import Choice
from psrt.torch._replica.copies import make_equal
from psrt.torch._replica.table import Table

PaceType = TypeVar("PaceType", bound=Pace)
Step = Callable[..., Any]


def values_of(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, as real numbers."""
    return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()


def by_parameter(saved: Mapping[Any, torch.Tensor], parameters: list[torch.Tensor]) -> dict[torch.Tensor, torch.Tensor]:
    """A distributed checkpoint makes text of the indices."""
    for index, values in saved.items():
        own = _compat.local_part(parameters[int(index)]) if int(index) < len(parameters) else None
        if own is None or values.shape not in (own.shape, (own.numel(),)):
            raise ValueError(f"the saved outer state of parameter {index}, of shape {list(values.shape)}, fits none")
    return {parameters[int(index)]: values for index, values in saved.items()}


class Pacer(Generic[PaceType]):
    """A run lasts from the first step to `finish`. This base is that of a worker that has nobody to wait for."""

    averages_changes = in_lockstep = False
    has_free_rounds = False  # they go on between this rank's steps

    def __init__(self, pace: PaceType, table: Table) -> None:
        self.pace, self.table, self.engine = pace, table, table.engine
        self.optimizers: list[weakref.ref[torch.optim.Optimizer]] = []
        self.take_step: Step = lambda: None  # of a wrapped optimizer
        self.parameters: list[torch.Tensor] = []
        self.rounds = self.runs = 0
        self._has_warned = False

    def start(self, parameters: list[torch.Tensor]) -> None:
        """Ranks with another pace fail here."""
        self.check_codecs(self.table.choice)
        self.parameters = parameters
        label = f"{self.describe()} of {len(parameters)} parameters"
        # A newcomer has counted none.
        [self.runs] = self.table.holders.vote(
            f"{self.table.holders_prefix} (pace)", [self.runs + 1], label=label
        ).wait()

    @property
    def job_steps(self) -> int:
        return self.rounds

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """A wrapped optimizer's."""
        return self.take_step(*args, **kwargs)

    def after_step(self, was_taken: bool) -> None:
        self.rounds += was_taken and not self.has_free_rounds

    def settle(self) -> None:
        """Returns once no round is under way."""

    def prepare(self) -> None:
        """After a change of the schedule, the codecs or the ranks, while no round is under way."""

    def finish(self) -> None:
        pass

    def interrupt(self) -> None:
        """The next run goes on with this one's unsent work."""

    def stop(self) -> None:
        """Ends a run on this rank alone."""

    def state_dict(self, is_for_all: bool) -> dict[str, Any]:
        """One that `is_for_all` ranks may be stored beside another rank's weights."""
        return {"pace": type(self.pace).__name__, "rounds": self.rounds}

    def load_state_dict(self, state: Mapping[str, Any], parameters: list[torch.Tensor]) -> None:
        """Its indices are into `parameters`. Raises ValueError before it changes anything."""
        self.rounds = state["rounds"]

    def describe(self) -> str:
        return str(self.pace)

    def alive_optimizers(self) -> list[torch.optim.Optimizer]:
        return [optimizer for reference in self.optimizers if (optimizer := reference())]

    def share(self, tensors: Iterable[torch.Tensor], what: str = "start") -> None:
        """Gives every replica the first one's values, one for each parameter."""
        named = dict(zip(map(self.table.own_name, self.parameters), tensors, strict=True))
        make_equal(self.table.group, f"{self.table.prefix} ({what})", named)

    def is_finite(self, tensors: Iterable[torch.Tensor]) -> bool:
        """Values that are not would spoil every worker's weights, and stay in the residuals."""
        is_finite = all(values_of(tensor).sum(dtype=wide_dtype(values_of(tensor))).isfinite() for tensor in tensors)
        if not (is_finite or self._has_warned):
            logger.warning(
                "%s: rank %d has NaN or infinite values, which its rounds leave out",
                self.table.prefix,
                self.engine.rank,
            )
        self._has_warned |= not is_finite
        return is_finite

    def objection_to(self, codec: Codec) -> str | None:
        if isinstance(codec, SignSgd):
            return "a vote has no magnitude to add up"
        if isinstance(codec, SparseLoCo) and not self.averages_changes:
            return "it is a rule for the mean of local steps"
        return "momentum belongs to the optimizer here" if codec.values["momentum"] else None

    def check_codecs(self, choice: Choice) -> None:
        kind = type(self.pace).__name__
        if choice.compressor:
            raise SetupError(f"{kind} takes compression as a spec, not as a compressor object")
        if choice.goal and not self.averages_changes:
            raise SetupError(f"{kind} needs a named codec: auto picks one in lockstep, or for local steps")
        for codec in (self.table.codec_of(parameter, choice) for parameter in self.table.names):
            if objection := self.objection_to(codec):
                raise SetupError(f"{kind} cannot use {codec.spec}, since {objection}: try rotate, onebit or topk")
