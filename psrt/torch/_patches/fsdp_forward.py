"""Seeing a root module's forward pass before FSDP gathers anything."""

import importlib
from collections.abc import Callable
from typing import Any

import torch

from psrt.torch import _compat
from psrt.torch._patches.patching import before, once


@once
def before_forward(callback: Callable[[torch.nn.Module], None]) -> None:
    def if_root(state: Any) -> None:
        if state._is_root is not False:
            callback(state._modules[0])

    before(importlib.import_module(_compat.FSDP_STATE_MODULE).FSDPState, "_lazy_init", "self", if_root)
