"""What the paces have in common."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch

from psrt.compression.codec import Codec
from psrt.compression.signs import SignSgd
from psrt.errors import SetupError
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
        own = parameters[int(index)] if int(index) < len(parameters) else None
        if own is None or values.shape not in (own.shape, (own.numel(),)):
            raise ValueError(f"the saved outer state of parameter {index}, of shape {list(values.shape)}, fits none")
    return {parameters[int(index)]: values for index, values in saved.items()}


class Pacer(Generic[PaceType]):
    """A run lasts from the first `step` to `finish`. This base is that of a worker that has nobody to wait for."""

    def __init__(self, pace: PaceType, optimizer: torch.optim.Optimizer, gradients: Gradients, plain_step: Step):
        self.pace, self.optimizer, self.gradients, self.plain_step = pace, optimizer, gradients, plain_step
        self.engine = gradients.group.engine
        self.parameters: list[torch.Tensor] = []
        self.rounds = self.runs = 0
        self.check_codecs()

    def start(self, parameters: list[torch.Tensor]) -> None:
        self.check_codecs()
        self.parameters = parameters

    def step(self, *args: Any, **kwargs: Any) -> Any:
        loss = self.plain_step(*args, **kwargs)
        self.rounds += 1
        return loss

    def finish(self) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        return {"rounds": self.rounds}

    def load_state_dict(self, state: dict[str, Any], parameters: list[torch.Tensor]) -> None:
        """Its indices are into `parameters`. Raises ValueError before it changes anything."""
        self.rounds = state["rounds"]

    def share(self, tensors: Sequence[torch.Tensor]) -> None:
        """Gives every rank the first one's values, one for each parameter. Ranks with another pace fail here."""
        group, prefix = self.gradients.group, self.gradients.prefix
        specs = [self.gradients.codec_of(parameter).spec for parameter in self.parameters]
        runs = torch.tensor([self.runs + 1], device="cpu")
        label = f"{self.pace} of {len(specs)} parameters, {sorted(set(specs))}"
        group.start([group.reduce(f"{prefix} (pace)", runs, runs, "max", label=label)], None).wait()
        self.runs = int(runs)  # a newcomer has counted none
        names = [f"{prefix} (start) {self.gradients.own_name(parameter)}" for parameter in self.parameters]
        root = min(self.engine.pacing.ranks, default=0)
        group.start([group.broadcast(name, t, root) for name, t in zip(names, tensors, strict=True)], None).wait()

    def objection_to(self, codec: Codec) -> str | None:
        if isinstance(codec, SignSgd):
            return "a vote has no magnitude to add up"
        return "momentum belongs to the optimizer here" if codec.values["momentum"] else None

    def check_codecs(self) -> None:
        kind = type(self.pace).__name__
        if self.gradients.choice.compressor:
            raise SetupError(f"{kind} takes compression as a spec, not as a compressor object")
        if self.gradients.choice.goal:
            raise SetupError(f"auto plans for steps in lockstep, so {kind} needs a named codec")
        for codec in map(self.gradients.codec_of, self.gradients.names):
            if objection := self.objection_to(codec):
                raise SetupError(f"{kind} cannot use {codec.spec}, since {objection}: try rotate, onebit or topk")
