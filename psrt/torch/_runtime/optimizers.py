"""Which rule a script's optimizers follow."""

import inspect
import weakref
from collections.abc import Container
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim import SGD, Adam, Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from psrt.torch import _compat
from psrt.torch._patches.patching import once, undoers

_stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def steps_as(optimizer: Optimizer, kind: type[Optimizer]) -> bool:
    """A subclass with a step of its own may mean something else by the same state."""
    plain_class = getattr(optimizer, "_plain_class", type(optimizer))
    return inspect.unwrap(plain_class.step) is inspect.unwrap(kind.step)


@_compat.untraced
def _note(optimizer: Optimizer, *_: Any) -> None:
    if not hasattr(optimizer, "consolidate_state_dict"):  # ZeroRedundancyOptimizer passes its steps on to another
        _stepped.add(optimizer)


@once
def watch_steps() -> None:
    undoers.append(register_optimizer_step_post_hook(_note).remove)


def rules_for(parameters: Container[torch.Tensor]) -> set[type[Optimizer]]:
    """Of those that have stepped a matrix among them since `watch_steps`: Adam, SGD, or Optimizer for any other."""

    def steps_matrix(optimizer: Optimizer) -> bool:
        own = (p for group in optimizer.param_groups for p in group["params"] if p in parameters)
        return any(not is_lazy(parameter) and parameter.dim() > 1 for parameter in own)

    known: tuple[type[Optimizer], ...] = Adam, SGD
    optimizers = filter(steps_matrix, list(_stepped))
    return {next((kind for kind in known if steps_as(optimizer, kind)), Optimizer) for optimizer in optimizers}
