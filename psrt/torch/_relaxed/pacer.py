"""What the paces have in common."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch

from psrt.compression.codec import Codec
from psrt.compression.signs import SignSgd
from psrt.compression.sparsifiers import SparseLoCo
from psrt.errors import SetupError
from psrt.torch import _compat
from psrt.torch._codecs.choice import Choice
from psrt.torch._gradients.copies import make_equal
from psrt.torch._gradients.gradients import Gradients
from psrt.torch._relaxed.paces import Pace

PaceType = TypeVar("PaceType", bound=Pace)
Step = Callable[..., Any]


def values_of(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, as real numbers."""
    return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()


def by_parameter(saved: dict[Any, torch.Tensor], parameters: list[torch.Tensor]) -> dict[torch.Tensor, torch.Tensor]:
    """A distributed checkpoint makes text of the indices."""
    for index, values in saved.items():
        own = _compat.local_part(parameters[int(index)]) if int(index) < len(parameters) else None
        if own is None or values.shape not in (own.shape, (own.numel(),)):
            raise ValueError(f"the saved outer state of parameter {index}, of shape {list(values.shape)}, fits none")
    return {parameters[int(index)]: values for index, values in saved.items()}


class Pacer(Generic[PaceType]):
    """A run lasts from the first `step` to `finish`. This base is that of a worker that has nobody to wait for."""

    averages = False  # or it sums

    def __init__(self, pace: PaceType, optimizer: torch.optim.Optimizer, gradients: Gradients, plain_step: Step):
        self.pace, self.optimizer, self.gradients, self.plain_step = pace, optimizer, gradients, plain_step
        self.engine = gradients.group.engine
        self.parameters: list[torch.Tensor] = []
        self.rounds = self.runs = 0
        self.check_codecs()

    def start(self, parameters: list[torch.Tensor]) -> None:
        self.check_codecs()
        self.parameters = parameters
        self.begin_run()

    @property
    def job_steps(self) -> int:
        return self.rounds

    def step(self, *args: Any, **kwargs: Any) -> Any:
        loss = self.plain_step(*args, **kwargs)
        self.rounds += 1
        return loss

    def skip(self) -> None:
        """In place of a step that this rank leaves out."""

    def finish(self) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        return {"rounds": self.rounds}

    def load_state_dict(self, state: dict[str, Any], parameters: list[torch.Tensor]) -> None:
        """Its indices are into `parameters`. Raises ValueError before it changes anything."""
        self.rounds = state["rounds"]

    def begin_run(self) -> None:
        """Ranks with another pace fail here."""
        holders = self.gradients.holders
        specs = [self.gradients.codec_of(parameter).spec for parameter in self.parameters]
        label = f"{self.describe()} of {len(specs)} parameters, {sorted(set(specs))}"
        # A newcomer has counted none.
        [self.runs] = holders.vote(f"{self.gradients.holders_prefix} (pace)", [self.runs + 1], label=label).wait()

    def describe(self) -> str:
        return str(self.pace)

    def share(self, tensors: Sequence[torch.Tensor], what: str = "start") -> None:
        """Gives every replica the first one's values, one for each parameter."""
        named = dict(zip(map(self.gradients.own_name, self.parameters), tensors, strict=True))
        make_equal(self.gradients.group, f"{self.gradients.prefix} ({what})", named)

    def objection_to(self, codec: Codec) -> str | None:
        if isinstance(codec, SignSgd):
            return "a vote has no magnitude to add up"
        if isinstance(codec, SparseLoCo) and not self.averages:
            return "it is a rule for the mean of local steps"
        return "momentum belongs to the optimizer here" if codec.values["momentum"] else None

    def check_codecs(self, choice: Choice | None = None) -> None:
        kind, choice = type(self.pace).__name__, choice or self.gradients.choice
        if choice.compressor:
            raise SetupError(f"{kind} takes compression as a spec, not as a compressor object")
        if choice.goal:
            raise SetupError(f'{kind} needs a named codec: auto picks one together with the pace, as pace="auto"')
        for codec in (self.gradients.codec_of(parameter, choice) for parameter in self.gradients.names):
            if objection := self.objection_to(codec):
                raise SetupError(f"{kind} cannot use {codec.spec}, since {objection}: try rotate, onebit or topk")
