"""Following a shard's parameter, which loading and `to()` may replace."""

import importlib
from collections.abc import Callable
from typing import Any

import torch

from psrt.torch._patches.patching import Original, around, once


@once
def after_reset(follow: Callable[[torch.Tensor, torch.Tensor], None]) -> None:
    """It gets the parameter as it was, and as it is."""
    module = importlib.import_module("torch.distributed.fsdp._fully_shard._fsdp_param")

    @around(module.FSDPParam, "reset_sharded_param", "self")
    def reset(original: Original, self: Any) -> None:
        old = self.sharded_param
        original(self)
        follow(old, self.sharded_param)
