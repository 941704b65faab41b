"""Finding a script's optimizers before their first step."""

from collections.abc import Callable
from typing import Any

import torch

from psrt.torch import _compat
from psrt.torch._patches.patching import after, once


@once
def after_new_parameters(callback: Callable[[Any], None]) -> None:
    after(torch.optim.Optimizer, "add_param_group", "self param_group", _compat.untraced(callback))
