"""Seeing the end of DDP's `join()`."""

from collections.abc import Callable
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from psrt.torch._patches.patching import before, once


@once
def before_last_broadcast(callback: Callable[[Any], None]) -> None:
    before(DistributedDataParallel, "_sync_final_model", "self is_last_joiner", callback)
