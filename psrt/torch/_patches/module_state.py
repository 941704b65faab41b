"""Seeing any module's `state_dict()` saved or loaded.

Hooks would miss what is loaded before a wrapper exists, and make a pickled module need psrt.
"""

from collections.abc import Callable
from typing import Any

import torch

from psrt.torch._patches.patching import Original, around, once


@once
def after_saving(callback: Callable[[Any, Any, str], None]) -> None:
    """It gets each module, the dictionary, and the prefix of the module's keys."""

    @around(torch.nn.Module, "_save_to_state_dict", "self destination prefix keep_vars")
    def save(original: Original, self: Any, destination: Any, prefix: str, keep_vars: bool) -> None:
        original(self, destination, prefix, keep_vars)
        callback(self, destination, prefix)


@once
def before_loading(callback: Callable[[Any, Any], None]) -> None:
    """It gets each module with its metadata."""

    @around(torch.nn.Module, "_load_from_state_dict", "self state_dict prefix local_metadata")
    def load(
        original: Original, self: Any, state_dict: Any, prefix: str, local_metadata: Any, *a: Any, **k: Any
    ) -> None:
        callback(self, local_metadata or {})
        original(self, state_dict, prefix, local_metadata, *a, **k)
