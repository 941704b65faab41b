"""The push_pull family: sums and averages over all ranks, matched by name."""

from typing import Any

import torch

from psrt.torch import _session
from psrt.torch._buffers import check_dense
from psrt.torch._codec_choice import codec_of, spec_for
from psrt.torch._collectives import Group
from psrt.torch._handle import Handle
from psrt.torch.compression import Compression

__all__ = [
    "byteps_push_pull",
    "poll",
    "push_pull",
    "push_pull_async",
    "push_pull_async_inplace",
    "push_pull_inplace",
    "synchronize",
]


def _start(
    tensor: torch.Tensor, out: torch.Tensor, average: bool, name: str | None, priority: int, compression: Any
) -> Handle[torch.Tensor]:
    session = _session.current()
    codec = codec_of(Compression.none if compression is None else compression)
    if name is None and codec.feedback:
        raise ValueError(f"{codec.spec} keeps a residual for each tensor, so this call needs a name")
    if not isinstance(name, str | None):
        raise TypeError(f"name must be a string, not {type(name).__name__}")
    group = Group.everyone(session.engine)
    plan = group.reduce(
        session.next_name("unnamed push_pull") if name is None else name,
        tensor,
        out,
        "mean" if average else "sum",
        codec=spec_for(codec, check_dense(tensor).dtype, tensor.numel(), session.engine.config),
        priority=int(priority),
    )
    return group.start([plan], out)


class _PushPull(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, *arguments: Any) -> torch.Tensor:
        ctx.arguments = arguments
        out = torch.empty_like(check_dense(tensor), memory_format=torch.contiguous_format)
        return _start(tensor, out, *arguments).wait()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        average, name, priority, compression = ctx.arguments
        name = None if name is None else f"{name} (gradient)"
        return _PushPull.apply(gradient, average, name, priority, compression), None, None, None, None


def push_pull(
    tensor: torch.Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
    compression: Any = Compression.none,
) -> torch.Tensor:
    """The average or sum of `tensor` over all ranks, as a new tensor. Differentiable.

    Calls without a name match in order. An integer average is floor division. A higher priority travels
    first. `version` has no effect.
    """
    result: torch.Tensor = _PushPull.apply(tensor, average, name, priority, compression)
    return result


def push_pull_async(
    tensor: torch.Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
    compression: Any = Compression.none,
) -> Handle[torch.Tensor]:
    """Starts a `push_pull` of the tensor's present values."""
    out = check_dense(tensor).clone(memory_format=torch.contiguous_format)
    return _start(out, out, average, name, priority, compression)


def push_pull_async_inplace(
    tensor: torch.Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
    compression: Any = Compression.none,
) -> Handle[torch.Tensor]:
    """Starts a `push_pull` into `tensor`. Leave the tensor alone until the handle is done."""
    return _start(tensor, tensor, average, name, priority, compression)


byteps_push_pull = push_pull_async_inplace


def push_pull_inplace(
    tensor: torch.Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
    compression: Any = Compression.none,
) -> torch.Tensor:
    """A `push_pull` into `tensor`, which it returns."""
    return _start(tensor, tensor, average, name, priority, compression).wait()


def poll(handle: Handle[torch.Tensor]) -> bool:
    """Whether `synchronize` would return, or raise, at once."""
    return _checked(handle).done()


def synchronize(handle: Handle[torch.Tensor]) -> torch.Tensor:
    """Waits for an asynchronous call and returns its result."""
    return _checked(handle).wait()


def _checked(handle: object) -> Handle[torch.Tensor]:
    if not isinstance(handle, Handle):
        raise TypeError(f"expected the handle that an asynchronous call returned, not {type(handle).__name__}")
    return handle
