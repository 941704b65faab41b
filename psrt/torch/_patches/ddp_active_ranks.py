"""Under `join()`, torch divides by the ranks that are still training only without a comm hook."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from psrt.torch._patches.patching import Original, around, once


@once
def count_for(state_of: Callable[[Any], Any]) -> None:
    """A hook's state gets `active_ranks`."""

    @around(DistributedDataParallel, "_check_global_requires_backward_grad_sync", "self is_joined_rank")
    def check(original: Original, self: Any, is_joined_rank: bool) -> Any:
        counts = not (is_joined_rank or self._divide_by_initial_world_size)
        if (state := state_of(self)) is not None:
            state.active_ranks = _count(self) if counts else None
        return None if state is not None and counts else original(self, is_joined_rank)


def _count(model: DistributedDataParallel) -> Callable[[], int]:
    """In place of the all-reduce by which DDP tells the ranks that have joined whether backward will communicate."""
    count = torch.full((1,), float(model.require_backward_grad_sync), device=model.device)
    work = dist.all_reduce(count, group=model.process_group, async_op=True)
    return functools.cache(lambda: work.wait() and int(count))
