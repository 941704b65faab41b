"""Seeing the default process group start and end, however torch's two functions for that were imported."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from psrt.torch._patches.callers import frame_of
from psrt.torch._patches.patching import Original, after, around, once


@once
def after_start(callback: Callable[[], None]) -> None:
    after(dist.distributed_c10d, "_update_default_pg", "pg", lambda group: None if group is None else callback())


@once
def before_end(callback: Callable[[], object]) -> None:
    """While its connections are open."""

    @around(dist.ProcessGroup, "shutdown")
    def announced(original: Original, self: Any) -> None:
        caller = frame_of("torch.distributed.distributed_c10d", "destroy_process_group")
        if caller and caller.f_locals["group"] in (None, dist.group.WORLD):
            callback()
        original(self)
