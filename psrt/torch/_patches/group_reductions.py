"""Seeing the all-reduces and reduce-scatters that a script calls on torch's own process groups."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from psrt.torch._patches.patching import Original, around, once

# It gets the group, the input, the output, the options, and a way to make torch's call. It returns the work.
Carrier = Callable[[dist.ProcessGroup, torch.Tensor, torch.Tensor, Any, Callable[[], Any]], Any]


@once
def divert(carry: Carrier) -> None:
    """Only as `torch.distributed`'s functions call them."""

    @around(dist.ProcessGroup, "allreduce")
    def all_reduce(original: Original, group: Any, *args: Any, **kwargs: Any) -> Any:
        match args:
            case [[torch.Tensor() as tensor], dist.AllreduceOptions() as options] if not kwargs:
                return carry(group, tensor, tensor, options, lambda: original(group, *args))
        return original(group, *args, **kwargs)

    is_renamed = hasattr(dist, "reduce_scatter_single")

    @around(dist.ProcessGroup, "reduce_scatter_single" if is_renamed else "_reduce_scatter_base")
    def reduce_scatter(original: Original, group: Any, *args: Any, **kwargs: Any) -> Any:
        match args:
            case [torch.Tensor() as out, torch.Tensor() as tensor, dist.ReduceScatterOptions() as options] if (
                not kwargs
            ):
                return carry(group, tensor, out, options, lambda: original(group, *args))
        return original(group, *args, **kwargs)
