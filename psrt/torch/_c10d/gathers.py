"""Horovod's gathers."""

import pickle
from typing import Any

import torch

from psrt.torch._c10d.collectives import Group
from psrt.torch._runtime import sessions
from psrt.torch._runtime.buffers import check_dense
from psrt.torch.ops import push_pull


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


def allgather_object(obj: Any, name: str | None = None) -> list[Any]:
    """Every rank's object, pickled, in rank order."""
    session = sessions.current()
    return gather_objects(Group.everyone(session.engine), name or session.next_name("unnamed allgather"), obj)


def gather_objects(group: Group, name: str, own: Any) -> list[Any]:
    joined, counts = group.gather_uneven(name, torch.frombuffer(bytearray(pickle.dumps(own)), dtype=torch.uint8))
    return [pickle.loads(part.numpy()) if len(part) else None for part in joined.split(counts)]
