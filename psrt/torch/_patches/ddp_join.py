"""Seeing the end of DDP's `join()`."""

from collections.abc import Callable
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from psrt.torch._patches.patching import Original, around, once


@once
def before_last_broadcast(callback: Callable[[Any], None]) -> None:
    @around(DistributedDataParallel, "_sync_final_model", "self is_last_joiner")
    def announced(original: Original, model: Any, is_last_joiner: bool) -> None:
        callback(model)
        original(model, is_last_joiner)
