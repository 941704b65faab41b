"""Before 2.14, torch keeps two functions to its own backends, and does not ask the group."""

import datetime
from typing import Any, cast

import torch.distributed as dist

from psrt.torch import _compat
from psrt.torch._patches.patching import Original, around, once


@once
def ask_psrt_groups() -> None:
    if hasattr(dist, "set_timeout"):
        return

    def barrier(original: Original, group: Any = None, timeout: Any = None, wait_all_ranks: bool = False) -> Any:
        if not isinstance(own := group or dist.group.WORLD, _compat.ProcessGroup):
            return original(group, timeout, wait_all_ranks)
        timeout = datetime.timedelta(seconds=timeout) if isinstance(timeout, int | float) else timeout
        cast(Any, own).monitored_barrier(timeout or dist.default_pg_timeout, wait_all_ranks=wait_all_ranks)

    for owner in (dist, dist.distributed_c10d):
        around(owner, "monitored_barrier", "group timeout wait_all_ranks")(barrier)

    @around(dist.distributed_c10d, "_set_pg_timeout", "timeout group")
    def set_timeout(original: Original, timeout: datetime.timedelta, group: Any = None) -> None:
        own: Any = group or dist.group.WORLD
        own.set_timeout(timeout) if isinstance(own, _compat.ProcessGroup) else original(timeout, group)
