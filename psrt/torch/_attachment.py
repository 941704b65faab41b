"""What codecs need to know of the optimizer and the loss scaler, which a gradient hook cannot see."""

import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch

from psrt.compression.state import UNKNOWN, Units
from psrt.worker.operation import Operation

_USUAL_MOMENTUM = 0.9  # a checkpoint holds the optimizer without the momentum that was taken from it


class Ledger:
    """Counts a step as kept unless a gradient overflowed, in any of the wrappers that one optimizer steps together."""

    def __init__(self, kept_steps: Counter[str]) -> None:
        self._kept_steps = kept_steps
        self._finished: dict[str, list[Operation]] = {}  # by wrapper
        self._overflowed = self.shared = False

    def begin(self, wrapper: str) -> None:
        if wrapper in self._finished:
            self.settle()

    def finish(self, wrapper: str, operations: list[Operation], overflowed: bool) -> None:
        self._finished[wrapper] = operations
        self._overflowed |= overflowed
        if not self.shared:
            self.settle()

    def settle(self) -> None:
        operations = [operation for of_wrapper in self._finished.values() for operation in of_wrapper]
        overflowed, self._finished, self._overflowed = self._overflowed, {}, False
        if not overflowed and all(operation.finite for operation in operations):
            for operation in operations:
                if operation.checks_finite:
                    name = operation.tensor.name
                    self._kept_steps[name] = max(self._kept_steps[name], (operation.step or 0) + 1)


_ledgers: "weakref.WeakKeyDictionary[torch.optim.Optimizer, Ledger]" = weakref.WeakKeyDictionary()


class Attachment:
    def __init__(self, kept_steps: Counter[str]) -> None:
        self.ledger = Ledger(kept_steps)
        self._optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._scaler: Any = None
        self._groups: dict[torch.Tensor, dict[str, Any]] = {}
        self._scale = UNKNOWN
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

    def read(self) -> None:
        """Once a step: loading an optimizer's state replaces its groups, and asking a scaler waits for the GPU."""
        self._groups = {parameter: group for group in self.groups() for parameter in group["params"]}
        self._scale = float(self._scaler.get_scale()) if self._scaler else UNKNOWN

    def units(self, parameter: torch.Tensor) -> Units:
        rate = self._groups.get(parameter, {}).get("lr")
        return Units(UNKNOWN if rate is None else abs(float(rate)), self._scale or UNKNOWN)

    def momentum(self, parameter: torch.Tensor) -> float:
        group = self._groups.get(parameter, {})
        return float(group.get("momentum") or group.get("betas", (0,))[0])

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
