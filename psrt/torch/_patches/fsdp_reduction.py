"""Seeing FSDP reduce a group's gradients inside the machine."""

import importlib
from collections.abc import Callable
from typing import Any

from psrt.torch._compat import FsdpGroup
from psrt.torch._patches.patching import Original, after, around, once


def _group_class() -> Any:
    return importlib.import_module("torch.distributed.fsdp._fully_shard._fsdp_param_group").FSDPParamGroup


@once
def before_reducing(callback: Callable[[FsdpGroup], None]) -> None:
    """In the backward passes that add to the shards' gradients. The last to be added runs first."""

    @around(_group_class(), "post_backward", "self")
    def announced(original: Original, self: Any, *args: Any) -> None:
        if self.reduce_grads and (self.all_reduce_grads or FsdpGroup(self).replicas is None):
            callback(FsdpGroup(self))
        original(self, *args)


@once
def after_reducing(callback: Callable[[], None]) -> None:
    """Once it has called the post-accumulate hooks of the shards, if any."""
    after(_group_class(), "post_backward", "self", lambda _: callback())
