"""The helpers of `torch.distributed.checkpoint` keep only an optimizer's "state" and "param_groups"."""

from collections.abc import Callable
from typing import Any

from psrt.torch._patches.callers import frame_of
from psrt.torch._patches.patching import Original, around, once
from psrt_autoload.imports import when_imported

_MODULE = "torch.distributed.checkpoint.state_dict"


@once
def extend(after_get: Callable[..., None], around_set: Callable[..., None]) -> None:
    """`after_get(optimizers, state, is_full)` may add to a result.

    `around_set(optimizers, state, from_rank_0, load)` calls `load` with what torch is to see.
    """

    def get(original: Original, model: Any, optimizers: Any, info: Any) -> Any:
        state = original(model, optimizers, info)
        if info.handle_optim and not frame_of(_MODULE, "_load_optim_state_dict"):
            after_get(optimizers, state, info.full_state_dict)
        return state

    def load(original: Original, model: Any, optimizers: Any, state: Any, info: Any) -> None:
        if info.handle_optim:
            around_set(optimizers, state, info.broadcast_from_rank0, lambda own: original(model, optimizers, own, info))

    when_imported(_MODULE, lambda helpers: around(helpers, "_get_optim_state_dict", "model optimizers info")(get))
    when_imported(_MODULE, lambda helpers: around(helpers, "_load_optim_state_dict", "model optimizers")(load))
