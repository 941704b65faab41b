"""Lets DDP's reducer read how many ranks are still training, for `join(divide_by_initial_world_size=False)`.

The reducer calls `Work.result()` from C++, where a backend written in Python cannot answer, and then hangs.
"""

import functools
from typing import Any, cast

import torch.distributed as dist

from psrt.torch._c10d.process_group import Work

_Reducer = cast(Any, dist).Reducer
_set_work = _Reducer._set_forward_pass_work_handle


@functools.cache
def _group_of_one() -> Any:
    """Gloo's work is native, and a sum over one rank returns its input."""
    gloo = cast(Any, dist).ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._threads = [gloo.create_device(hostname="127.0.0.1")], 1
    return gloo(dist.HashStore(), 0, 1, options)


def _set_native_work(reducer: Any, work: Any, divides_by_initial_size: bool) -> None:
    if isinstance(work, Work) and not divides_by_initial_size:
        work = _group_of_one().allreduce([work.result()[0].cpu()])
    _set_work(reducer, work, divides_by_initial_size)


def install() -> None:
    _Reducer._set_forward_pass_work_handle = _set_native_work
