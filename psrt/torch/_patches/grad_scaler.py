"""Seeing a GradScaler at work. An optimizer hears nothing of its look for overflows, or of a step that it skips."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from psrt.torch import _compat
from psrt.torch._patches.patching import Original, after, around, once
from psrt_autoload.imports import when_imported


@once
def after_scaling(callback: Callable[[Any], None]) -> None:
    call = _compat.untraced(callback)
    after(torch.amp.GradScaler, "scale", "self outputs", call)
    when_imported(
        "torch.distributed.fsdp.sharded_grad_scaler", lambda m: after(m.ShardedGradScaler, "scale", "self", call)
    )


@once
def around_steps(before_check: Callable[[Any], None], after_step: Callable[[Any], None]) -> None:
    """Each gets the optimizer. `before_check` also runs before the script's own `unscale_`."""
    thread = threading.local()

    @around(torch.amp.GradScaler, "unscale_", "self optimizer")
    def unscale(original: Original, self: Any, optimizer: Any) -> None:
        if self.is_enabled() and not getattr(thread, "is_in_step", False):
            before_check(optimizer)
        original(self, optimizer)

    @around(torch.amp.GradScaler, "step", "self optimizer")
    def step(original: Original, self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.is_enabled():
            return original(self, optimizer, *args, **kwargs)
        before_check(optimizer)
        thread.is_in_step = True
        try:
            result = original(self, optimizer, *args, **kwargs)
        finally:
            thread.is_in_step = False
        after_step(optimizer)
        return result
