"""The push_pull family: sums and averages over all ranks, matched by name."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from psrt.compression.rules import applied_spec
from psrt.torch._c10d.backend import group_of
from psrt.torch._c10d.collectives import Collective, Group
from psrt.torch._c10d.handle import Handle
from psrt.torch._c10d.lifecycle import init, local_rank, local_size, rank, resume, shutdown, size, suspend
from psrt.torch._replica.choice import choose
from psrt.torch._runtime import sessions
from psrt.torch._runtime.buffers import check_dense, dtype_name
from psrt.torch.compression import Compression

__all__ = [
    "byteps_push_pull",
    "byteps_torch_set_num_grads",
    "declare",
    "init",
    "local_rank",
    "local_size",
    "poll",
    "push_pull",
    "push_pull_async",
    "push_pull_async_inplace",
    "push_pull_group_sync_inplace",
    "push_pull_inplace",
    "rank",
    "resume",
    "shutdown",
    "size",
    "suspend",
    "synchronize",
]

Result = TypeVar("Result")
_Options = tuple[bool, str | None, int, Any, dist.ProcessGroup | None]  # as `_start` takes them


def _start(
    tensor: torch.Tensor,
    out: torch.Tensor,
    average: bool,
    name: str | None,
    priority: int,
    compression: Any,
    process_group: dist.ProcessGroup | None,
) -> Handle[torch.Tensor]:
    session = sessions.current()
    choice = choose(Compression.none if compression is None else compression)
    codec, config = choice.rules.codec_for(name or "", check_dense(tensor).numel()), session.engine.config
    if name is None and codec.stateful:
        raise ValueError(f"{codec.spec} keeps state for each tensor, so this call needs a name")
    if name is not None:
        declare(name)
    source, context = choice.compressor.compress(tensor.detach()) if choice.compressor else (tensor, None)
    target = torch.empty_like(source, memory_format=torch.contiguous_format) if choice.compressor else out
    group = group_of(process_group)
    collectives = [
        group.reduce(
            session.next_name(f"unnamed push_pull{group.series}") if name is None else name + group.series,
            source,
            target,
            "mean" if average else "sum",
            codec=applied_spec(
                codec,
                dtype_name(source),
                source.numel(),
                config.min_compress_bytes if config.uses_servers else math.inf,
            ),
            priority=int(priority),
        )
    ]
    if choice.compressor:
        collectives.append(Collective([], lambda: out.detach().copy_(choice.compressor.decompress(target, context))))
    return group.start(collectives, out)


def declare(name: str) -> None:
    """Checks a name. Tensors match by name, so none needs declaring."""
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, not {type(name).__name__}")


class _PushPull(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, *arguments: Any) -> torch.Tensor:
        ctx.arguments = arguments
        out = torch.empty_like(check_dense(tensor), memory_format=torch.contiguous_format)
        return _start(tensor, out, *arguments).wait()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        average, name, priority, compression, group = ctx.arguments
        name = None if name is None else f"{name} (gradient)"
        return _PushPull.apply(gradient, average, name, priority, compression, group), None, None, None, None, None


def _with_usual_arguments(call: Callable[[torch.Tensor, _Options], Result]) -> Callable[..., Result]:
    """The four calls share BytePS's signature."""

    def public(
        tensor: torch.Tensor,
        average: bool = True,
        name: str | None = None,
        version: int = 0,
        priority: int = 0,
        compression: Any = Compression.none,
        *,
        group: dist.ProcessGroup | None = None,
    ) -> Result:
        return call(tensor, (average, name, priority, compression, group))

    public.__name__ = public.__qualname__ = call.__name__
    public.__doc__ = call.__doc__
    return public


@_with_usual_arguments
def push_pull(tensor: torch.Tensor, options: _Options) -> torch.Tensor:
    """The average or sum of `tensor` over all ranks or those of `group`, as a new tensor. Differentiable.

    Calls without a name match in order. An integer average is floor division. A higher priority travels
    first. `version` has no effect.
    """
    result: torch.Tensor = _PushPull.apply(tensor, *options)
    return result


@_with_usual_arguments
def push_pull_async(tensor: torch.Tensor, options: _Options) -> Handle[torch.Tensor]:
    """Starts a `push_pull` of the tensor's present values."""
    out = check_dense(tensor).clone(memory_format=torch.contiguous_format)
    return _start(out, out, *options)


@_with_usual_arguments
def push_pull_async_inplace(tensor: torch.Tensor, options: _Options) -> Handle[torch.Tensor]:
    """Starts a `push_pull` into `tensor`. Leave the tensor alone until the handle is done."""
    return _start(tensor, tensor, *options)


@_with_usual_arguments
def push_pull_inplace(tensor: torch.Tensor, options: _Options) -> torch.Tensor:
    """A `push_pull` into `tensor`, which it returns."""
    return _start(tensor, tensor, *options).wait()


byteps_push_pull = push_pull_async_inplace


def byteps_torch_set_num_grads(num_grads: int) -> int:
    """Where the count of `push_pull_group_sync_inplace` starts again."""
    session = sessions.current()
    session.calls_in_a_group, session.counters["group sync"] = num_grads, 0
    return 0


def push_pull_group_sync_inplace(
    tensor: torch.Tensor, average: bool = True, name: str | None = None, version: int = 0, priority: int = 0
) -> tuple[Handle[torch.Tensor], int]:
    """`push_pull_async_inplace`, and the number of this call in its group, from 1. BytePS's own DDP uses it."""
    session = sessions.current()
    earlier = session.next_number("group sync")
    count = 1 + (earlier % session.calls_in_a_group if session.calls_in_a_group > 0 else earlier)
    return push_pull_async_inplace(tensor, average, name, version, priority), count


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


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, name: str | None) -> torch.Tensor:
        session = sessions.current()
        group = Group.everyone(session.engine)
        joined, counts = group.gather_uneven(name or session.next_name("unnamed allgather"), tensor)
        ctx.rows = slice(sum(counts[: group.position]), sum(counts[: group.position + 1]))
        ctx.name = name and f"{name} (gradient)"
        return joined

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return push_pull(gradient, average=False, name=ctx.name)[ctx.rows], None


def allgather(tensor: torch.Tensor, name: str | None = None) -> torch.Tensor:
    """Every rank's tensor, joined along the first dimension, whose length may differ. Differentiable."""
    joined: torch.Tensor = _AllGather.apply(tensor if check_dense(tensor).dim() else tensor[None], name)
    return joined
