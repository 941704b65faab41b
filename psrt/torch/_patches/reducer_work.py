"""DDP's reducer calls `Work.result()` from C++, where a backend written in Python cannot answer, and then hangs."""

import functools
from typing import Any, cast

import torch.distributed as dist

from psrt.torch import _compat
from psrt.torch._patches.patching import Original, around, once


@functools.cache
def _gloo_group_of_one() -> Any:
    gloo = cast(Any, dist).ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._threads = [gloo.create_device(hostname="127.0.0.1")], 1
    return gloo(dist.HashStore(), 0, 1, options)


@once
def make_native() -> None:
    """For `join(divide_by_initial_world_size=False)`. Gloo's work is native, and a sum over one rank is its input."""

    @around(cast(Any, dist).Reducer, "_set_forward_pass_work_handle")
    def set_work(original: Original, reducer: Any, work: Any, divides_by_initial_size: bool) -> None:
        if isinstance(work, _compat.Work) and not divides_by_initial_size:
            work = _gloo_group_of_one().allreduce([work.result()[0].cpu()])
        original(reducer, work, divides_by_initial_size)
