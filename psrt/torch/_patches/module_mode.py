"""Seeing `train()` and `eval()`, for which torch has no hook."""

from collections.abc import Callable
from typing import Any

import torch

from psrt.torch import _compat
from psrt.torch._patches.patching import after, once


@once
def after_change(callback: Callable[[Any], None]) -> None:
    after(torch.nn.Module, "train", "self mode", _compat.untraced(callback))
