"""The hooks by which a parameter tells its averager of a gradient."""

import gc
import weakref
from collections.abc import Callable, Iterable, Sequence

import torch

from psrt.torch import _compat
from psrt.torch._autograd import passes
from psrt.torch._autograd.averager import Averager
from psrt.torch._autograd.keeper import Keeper
from psrt.torch._synchronizer.synchronizer import belongs_to_model


class Hooks(Keeper):
    def __init__(self, averager: Averager, parameter: torch.Tensor, hook: Callable[[torch.Tensor], None]) -> None:
        self.averager, self.hook = averager, hook
        frozen = not parameter.requires_grad  # for now: only a tensor that requires a gradient takes a hook
        self.handles = [parameter.requires_grad_(True).register_post_accumulate_grad_hook(hook)]
        if not averager.table.is_model:  # FSDP calls no such hook
            before = weakref.WeakMethod(averager.on_arrival)
            self.handles.append(
                parameter.register_hook(torch.compiler.disable(lambda _: (call := before()) and call()))
            )
        parameter.requires_grad_(not frozen)


@_compat.untraced
def _on_gradient(parameter: torch.Tensor) -> None:
    if hooks := Hooks.of(parameter):
        # The script's own hooks may yet edit the gradient.
        passes.on_gradients(hooks.averager, [parameter], are_final=len(_compat.post_accumulate_hooks(parameter)) == 1)


def watch_parameters(
    averager: Averager, parameters: Sequence[torch.Tensor], hook: Callable[[torch.Tensor], None] = _on_gradient
) -> None:
    """A model's wrapper keeps its parameters. An earlier optimizer gives them up."""
    forget_dropped_ddp(parameters)
    for parameter in parameters:
        if (parameter.is_floating_point() or parameter.is_complex()) and not belongs_to_model(parameter):
            averager.synchronizer.claim([parameter])
            stop_averaging(parameter)
            Hooks(averager, parameter, hook).give_to(parameter)


def stop_averaging(parameter: torch.Tensor) -> None:
    if earlier := Hooks.take_from(parameter):
        for handle in earlier.handles:
            handle.remove()


def forget_dropped_ddp(parameters: Iterable[torch.Tensor]) -> None:
    """Or each rank's garbage collector would decide who averages them."""
    if any(map(belongs_to_model, parameters)):
        gc.collect()
