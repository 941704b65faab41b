"""Seeing a root module's forward pass before FSDP gathers anything."""

import importlib
from collections.abc import Callable
from typing import Any

import torch

from psrt.torch import _compat
from psrt.torch._patches.patching import Original, around, once


@once
def before_forward(callback: Callable[[torch.nn.Module], None]) -> None:
    @around(importlib.import_module(_compat.FSDP_STATE_MODULE).FSDPState, "_lazy_init", "self")
    def announced(original: Original, self: Any) -> None:
        if self._is_root is not False:
            callback(self._modules[0])
        original(self)
