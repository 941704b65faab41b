"""DDP in a job whose members change. A newcomer constructs its wrapper and rebuilds its buckets alone."""

# mypy: disable-error-code="override"

from collections.abc import Sequence
from typing import Any

import torch

from psrt.errors import PeerLostError
from psrt.torch import _compat
from psrt.torch._c10d.collectives import Group
from psrt.torch._c10d.process_group import ProcessGroup
from psrt.torch._c10d.work import Work
from psrt.torch._runtime import sessions


class AnsweredLocally(ProcessGroup):
    """Only the map of unused parameters travels, since every step has one. Buckets never reach the wire."""

    def __init__(self, static_graph: bool) -> None:
        session = sessions.current()
        super().__init__(f"of model {session.wrapper_counts['model']}", range(session.engine.size))
        self._static_graph = static_graph
        _compat.list_ranks(self, list(range(self.size())))

    def broadcast(self, tensors: Any, opts: Any = 0) -> Work:
        return self._start([], tensors)

    def allgather(self, outputs: Any, tensors: Any, opts: Any = None) -> Work:
        for out in outputs[0]:
            out.copy_(tensors[0])
        return self._start([], outputs[0])

    def allreduce(self, tensors: Any, opts: Any = None, op: Any = None) -> Work:
        once_only = self._static_graph and tensors[0].dtype == torch.int32
        return self._start([], tensors) if once_only else super().allreduce(tensors, opts, op)


def copy_from_rank_0(group: Group, named: Sequence[tuple[str, torch.Tensor]]) -> None:
    """If rank 0 dies meanwhile, each keeps its own values."""
    copies = [tensor.detach().clone() for _, tensor in named]
    try:
        group.start(
            [group.broadcast(name, copy, 0) for (name, _), copy in zip(named, copies, strict=True)], None
        ).wait()
    except PeerLostError:
        if group.engine.failed:
            raise
        return
    for (_, tensor), copy in zip(named, copies, strict=True):
        tensor.data.copy_(copy)  # past autograd, which may hold a buffer for an earlier forward pass
