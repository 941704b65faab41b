"""DiLoCo: steps alone, then an outer step on the workers' mean change."""

from typing import Any

import torch

from psrt.torch._relaxed.pacer import Pacer, by_parameter
from psrt.torch._relaxed.paces import LocalSteps


def _wide(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """A copy in fp32 or wider, so that small outer steps add up."""
    dtype = torch.promote_types(like.dtype, torch.float32)
    return tensor.detach().to(like.device, dtype, copy=True, memory_format=torch.contiguous_format)


class LocalStepsPacer(Pacer[LocalSteps]):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._steps = 0  # since the last exchange
        self._anchors: dict[torch.Tensor, torch.Tensor] = {}  # the weights that it left
        self._momenta: dict[torch.Tensor, torch.Tensor] = {}

    def start(self, parameters: list[torch.Tensor]) -> None:
        super().start(parameters)
        # An anchor is more precise than a 16-bit parameter, so it stays unless the user has changed the weights.
        kept = {p: a for p, a in self._anchors.items() if self._steps or torch.equal(a.to(p.dtype), p)}
        self._anchors = {p: kept[p] if p in kept else _wide(p, p) for p in parameters}
        self.share(list(self._anchors.values()))
        if not self._steps:  # else a checkpoint has put this rank between two exchanges
            for parameter, anchor in self._anchors.items():
                parameter.detach().copy_(anchor)

    def step(self, *args: Any, **kwargs: Any) -> Any:
        loss = self.plain_step(*args, **kwargs)
        self._steps += 1
        if self._steps >= self.pace.steps:
            self._exchange()
        return loss

    def finish(self) -> None:
        while self._exchange():
            pass

    def _exchange(self) -> bool:
        """False if no rank had stepped, which means that all are finishing."""
        group, gradients = self.gradients.group, self.gradients
        stepped = torch.tensor([float(self._steps > 0)], dtype=torch.float64, device="cpu")
        group.start([group.reduce(f"{gradients.prefix}/(has stepped)", stepped, stepped, "mean")], None).wait()
        if not (share := float(stepped)):
            return False
        changes = {p: _wide(anchor.to(p.dtype), p).sub_(p.detach()) for p, anchor in self._anchors.items()}
        handle = group.start([gradients.average(p, change) for p, change in changes.items()], None)
        gradients.end_step()
        handle.wait()
        for parameter, change in changes.items():
            change.div_(share)  # ranks that have finished added zeros
            if self.pace.momentum:
                if parameter not in self._momenta:
                    self._momenta[parameter] = torch.zeros_like(change)
                change.add_(self._momenta[parameter].mul_(self.pace.momentum).add_(change), alpha=self.pace.momentum)
            parameter.detach().copy_(self._anchors[parameter].sub_(change, alpha=self.pace.lr))
        self._steps, self.rounds = 0, self.rounds + 1
        return True

    def state_dict(self) -> dict[str, Any]:
        index = {parameter: index for index, parameter in enumerate(self.gradients.names)}
        anchors, momenta = ({index[p]: t for p, t in held.items()} for held in (self._anchors, self._momenta))
        return {**super().state_dict(), "steps": self._steps, "anchors": anchors, "momenta": momenta}

    def load_state_dict(self, state: dict[str, Any], parameters: list[torch.Tensor]) -> None:
        anchors, momenta = (by_parameter(state.get(key, {}), parameters) for key in ("anchors", "momenta"))
        super().load_state_dict(state, parameters)
        self._steps = state["steps"]
        self._anchors, self._momenta = (
            {p: _wide(saved, p) for p, saved in held.items()} for held in (anchors, momenta)
        )
