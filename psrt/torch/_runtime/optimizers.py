"""The steps of a script's optimizers, and which rule they follow."""

import inspect
import weakref
from collections.abc import Callable, Container
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim import SGD, Adam, Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from psrt.torch import _compat
from psrt.torch._patches.patching import once, undoers


class Listeners:
    """Methods, each for as long as its object lives."""

    def __init__(self, register: Callable[[Callable[..., None]], Any]) -> None:
        self._register = register
        self._methods: weakref.WeakKeyDictionary[object, Callable[..., None]] = weakref.WeakKeyDictionary()

    def add(self, method: Any) -> None:
        self._methods[method.__self__] = method.__func__
        self._install()

    @once
    def _install(self) -> None:
        undoers.append(self._register(self._call).remove)

    @_compat.untraced
    def _call(self, optimizer: Optimizer, *_: Any) -> None:
        if not hasattr(optimizer, "consolidate_state_dict"):  # ZeroRedundancyOptimizer passes its steps on to another
            for listener, function in list(self._methods.items()):
                function(listener, optimizer)


before_steps, after_steps = Listeners(register_optimizer_step_pre_hook), Listeners(register_optimizer_step_post_hook)


def steps_as(optimizer: Optimizer, kind: type[Optimizer]) -> bool:
    """A subclass with a step of its own may mean something else by the same state."""
    plain_class = getattr(optimizer, "_plain_class", type(optimizer))
    return inspect.unwrap(plain_class.step) is inspect.unwrap(kind.step)


class Stepped:
    """The optimizers that have taken a step since this was made."""

    def __init__(self) -> None:
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        after_steps.add(self._note)

    def _note(self, optimizer: Optimizer) -> None:
        self._optimizers.add(optimizer)

    def least_bits(self, parameters: Container[torch.Tensor], corrects_noise: bool) -> int:
        """That those of the matrices among `parameters` bear. It is 0 until there is one."""

        def steps_matrix(optimizer: Optimizer) -> bool:
            own = (p for group in optimizer.param_groups for p in group["params"] if p in parameters)
            return any(not is_lazy(parameter) and parameter.dim() > 1 for parameter in own)

        def bits(optimizer: Optimizer) -> int:
            return 2 - corrects_noise if steps_as(optimizer, Adam) else 1 if steps_as(optimizer, SGD) else 4

        return max(map(bits, filter(steps_matrix, list(self._optimizers))), default=0)
