"""What codecs need to know of the optimizer and the loss scaler, which a gradient hook cannot see."""

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from psrt.compression.state import UNKNOWN_SCALE
from psrt.torch._c10d.collectives import Group
from psrt.torch._c10d.handle import Handle
from psrt.torch._runtime.kept_steps import Counts, KeptSteps
from psrt.worker.operation import Request

_USUAL_MOMENTUM = 0.9  # a checkpoint holds the optimizer without the momentum that was taken from it


class Sent(NamedTuple):
    """A gradient or a bucket that is under way, with its slots and kept steps if it counts them."""

    request: Request
    counted: tuple[Counts, Counts] | tuple[int, int] | None = None


class Ledger:
    """Counts a step as kept unless a gradient overflowed, in any of the wrappers that one optimizer steps together."""

    def __init__(self, kept_steps: KeptSteps) -> None:
        self._kept_steps = kept_steps
        self._finished: dict[str, list[Sent]] = {}  # by wrapper
        self._overflowed = self.shared = False
        self._of_other_shards: list[Handle[list[int]]] = []

    def begin(self, wrapper: str) -> None:
        if wrapper in self._finished:
            self.settle()

    def finish(
        self, wrapper: str, sent: list[Sent], overflowed: bool, of_other_shards: Handle[list[int]] | None
    ) -> None:
        self._finished[wrapper] = sent
        self._overflowed |= overflowed
        if of_other_shards:
            self._of_other_shards.append(of_other_shards)
        elif not self.shared:
            self.settle()

    def settle(self) -> None:
        sent = [one for of_wrapper in self._finished.values() for one in of_wrapper]
        overflowed, self._finished, self._overflowed = self._overflowed, {}, False
        votes, self._of_other_shards = self._of_other_shards, []
        overflowed |= any(vote.wait()[0] for vote in votes)
        if not overflowed and all(request.finite for request, _ in sent):
            for slots, steps in (counted for _, counted in sent if counted):
                self._kept_steps.raise_to(slots, steps + 1)


_ledgers: "weakref.WeakKeyDictionary[torch.optim.Optimizer, Ledger]" = weakref.WeakKeyDictionary()


class Attachment:
    def __init__(self, kept_steps: KeptSteps) -> None:
        self.ledger = Ledger(kept_steps)
        self._optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._scaler: Any = None
        self.scale = UNKNOWN_SCALE
        self._taken: dict[str, Any] = {}  # the optimizer's own momentum settings, while a codec applies them

    def attach(self, optimizer: torch.optim.Optimizer | None, scaler: Any) -> None:
        if optimizer is not None and not hasattr(optimizer, "param_groups"):
            raise TypeError(f"attach needs an optimizer first, not a {type(optimizer).__name__}")
        if scaler is not None and not hasattr(scaler, "get_scale"):
            raise TypeError(f"attach needs a GradScaler, or something with get_scale(), not a {type(scaler).__name__}")
        self._scaler = scaler or self._scaler
        if optimizer is not None:
            self._optimizers.add(optimizer)
            if (ledger := _ledgers.setdefault(optimizer, self.ledger)) is not self.ledger:
                self.ledger.settle()
                self.ledger, ledger.shared = ledger, True

    def groups(self) -> Iterable[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def read_scale(self) -> None:
        """Once a step, since asking a scaler waits for the GPU."""
        self.scale = (float(self._scaler.get_scale()) if self._scaler else UNKNOWN_SCALE) or UNKNOWN_SCALE

    def agree_on_scale(self, group: Group, name: str, has_joined: bool) -> None:
        """A rank that has run out of batches no longer updates its scaler."""
        scale = torch.tensor([UNKNOWN_SCALE if has_joined else self.scale], dtype=torch.float64, device="cpu")
        self.scale = float(group.start([group.reduce(name, scale, scale, "max")], scale).wait())

    def parameters_with_momentum(self) -> set[torch.Tensor]:
        groups = (group for group in self.groups() if group.get("momentum") or group.get("betas", (0,))[0])
        return {parameter for group in groups for parameter in group["params"]}

    def take_momentum(self) -> float:
        for group in self.groups():
            if group.get("momentum"):
                self._taken = {key: group[key] for key in ("momentum", "nesterov") if key in group}
                group.update({key: type(value)(0) for key, value in self._taken.items()})
        return float(self._taken.get("momentum", _USUAL_MOMENTUM))

    def return_momentum(self) -> None:
        for group in self.groups():
            group.update(self._taken)
        self._taken = {}
