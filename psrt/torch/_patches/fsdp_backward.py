"""Seeing the end of FSDP's backward pass, which a pipeline's schedule reaches outside backward too."""

import importlib
from collections.abc import Callable
from typing import Any

import torch

from psrt.torch import _compat
from psrt.torch._patches.patching import after, once


@once
def after_backward(callback: Callable[[list[torch.Tensor], bool], None]) -> None:
    """It gets the parameters that FSDP has not reduced, and whether `finalize_backward()` is yet to come."""

    def report(state: Any, is_final: bool) -> None:
        goes_on = not is_final and bool(getattr(state._state_ctx, "manual_backward_finalization_active", False))
        groups = _compat.groups_in(state._state_ctx.all_states)
        holding = (group for group in groups if goes_on or not (group.reduce_grads and group.all_reduce_grads))
        callback([each.sharded_param for group in holding for each in group.fsdp_params], goes_on)

    state_class = importlib.import_module(_compat.FSDP_STATE_MODULE).FSDPState
    after(state_class, "_root_post_backward_final_callback", "self", lambda state: report(state, is_final=False))
    if hasattr(state_class, "finalize_backward"):
        after(state_class, "finalize_backward", "self", lambda state: report(state, is_final=True))
