"""Seeing DDP's forward passes. A module hook would make a pickled model need psrt, and misses `replicate()`."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from psrt.torch import _compat
from psrt.torch._patches.patching import after, before, once


@once
def before_forward(callback: Callable[[Any], None]) -> None:
    before(DistributedDataParallel, "_pre_forward", "self inputs", _compat.untraced(callback))


@once
def when_training(callback: Callable[[Any], None]) -> None:
    """In each forward pass with gradients, after any hook that DDP adds itself; and at `join()`."""
    call = _compat.untraced(callback)
    after(DistributedDataParallel, "_pre_forward", "self inputs", lambda model: torch.is_grad_enabled() and call(model))
    after(DistributedDataParallel, "join_hook", "self", callback)
