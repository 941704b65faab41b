"""The script's own all-reduce, to which a model's gradients are left where that is the better way."""

import weakref

import torch
import torch.distributed as dist

from psrt.torch import _compat
from psrt.torch._c10d.process_group import ProcessGroup


class Stock:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = weakref.ref(group)
        self.is_chosen = False
        self.is_final = False  # a CUDA graph replays it, and no Python runs then

    @property
    def group(self) -> dist.ProcessGroup:
        group = self._group()
        assert group is not None  # the model holds it
        return group

    def __str__(self) -> str:
        return f"the script's own all-reduce ({dist.get_backend(self.group)})"


def stock_for(group: dist.ProcessGroup | None, is_elastic: bool) -> Stock | None:
    """None if psrt is the backend itself, or if the members change, which no group of torch's survives."""
    is_torchs = group is not None and _compat.ranks_of(group) and not isinstance(group, ProcessGroup)
    return Stock(group) if group is not None and is_torchs and not is_elastic else None


def mean_of_bucket(group: dist.ProcessGroup, buffer: torch.Tensor, ranks: int) -> "torch.futures.Future[torch.Tensor]":
    """As DDP without a hook."""
    work = dist.all_reduce(buffer.div_(ranks), group=group, async_op=True)
    future: torch.futures.Future[torch.Tensor] = work.get_future().then(lambda done: done.value()[0])
    return future
