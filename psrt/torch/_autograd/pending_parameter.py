"""Parameters that notice their next use, wherever it is: in another module, a regulariser or a checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from psrt.torch import _compat
from psrt.torch._autograd.keeper import Keeper

# These say nothing of a parameter's values.
_DESCRIPTIONS = frozenset(
    [
        "__hash__",
        "__len__",
        "shape",
        "size",
        "dim",
        "ndim",
        "numel",
        "dtype",
        "device",
        "layout",
        "stride",
        "requires_grad",
        "requires_grad_",
        "is_leaf",
        "grad_fn",
        "is_sparse",
        "is_cpu",
        "is_cuda",
        "is_contiguous",
        "is_complex",
        "is_floating_point",
        "retains_grad",
        "nbytes",
        "empty_like",
        "zeros_like",
    ]
)


@dataclass
class _Listener(Keeper):
    on_use: Callable[[torch.Tensor, bool], None]  # with whether it is the gradient that is being used


class _Watched(torch.nn.Parameter):
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return torch.nn.Parameter(*args, **kwargs)  # a copy is owed nothing

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name in ("__get__", "__set__", "__delete__"):
            name = function.__self__.__name__
        with _compat.without_subclass_dispatch():
            if name not in _DESCRIPTIONS:
                for value in _compat.tree_leaves((args, kwargs)):
                    if type(value) is cls and (listener := _Listener.of(value)):
                        listener.on_use(value, name in ("grad", "_grad"))
            return function(*args, **kwargs or {})


def can_watch(parameter: torch.Tensor) -> bool:
    return type(parameter) in (torch.nn.Parameter, _Watched)


def watch(parameter: torch.Tensor, listener: Callable[[torch.Tensor, bool], None]) -> None:
    _Listener(listener).give_to(parameter)
    parameter.__class__ = _Watched


def release(parameter: torch.Tensor) -> None:
    if _Listener.take_from(parameter):
        parameter.__class__ = torch.nn.Parameter
