"""What FSDP's gather and scatter are not told: where a forward pass starts, and whose gradients a buffer holds."""

import importlib
import threading
from collections.abc import Callable
from typing import Any

from psrt.torch import _compat
from psrt.torch._compat import FsdpGroup, FsdpShard
from psrt.torch._patches.patching import Original, around, before, once

_PACKAGE = "torch.distributed.fsdp._fully_shard"


class _Reducing(threading.local):
    shards: list[FsdpShard]
    divisor: float


reducing = _Reducing()  # during a scatter


@once
def describe_scatters() -> None:
    @around(importlib.import_module(f"{_PACKAGE}._fsdp_param_group"), "foreach_reduce", "fsdp_params")
    def note_shards(original: Original, fsdp_params: list[Any], *args: Any, **kwargs: Any) -> Any:
        reducing.shards = list(map(FsdpShard, fsdp_params))
        try:
            return original(fsdp_params, *args, **kwargs)
        finally:
            reducing.shards = []  # or they would keep a deleted model alive

    @around(
        importlib.import_module(f"{_PACKAGE}._fsdp_collectives"), "_get_gradient_divide_factors", "reduce_scatter_group"
    )
    def note_divisor(original: Original, *args: Any, **kwargs: Any) -> Any:
        factors = original(*args, **kwargs)
        reducing.divisor = factors[1] or 1
        return factors


@once
def before_passes(callback: Callable[[FsdpGroup], None]) -> None:
    """Before a forward pass of a whole model, or of a part that is called alone. It gets each of the model's groups."""

    def if_outermost(state: Any) -> None:
        if (state._is_root or state._state_ctx.iter_forward_root is None) and _compat.backward_pass_number() == -1:
            for group in _compat.groups_in(state._state_ctx.all_states):
                callback(FsdpGroup(group))

    def if_interrupted(group: Any) -> None:
        """After an exception in forward, FSDP takes that pass to be under way still."""
        if len(group.modules) == 1 and group._training_state.name == "FORWARD" and _compat.backward_pass_number() == -1:
            callback(FsdpGroup(group))

    before(importlib.import_module(_compat.FSDP_STATE_MODULE).FSDPState, "_root_pre_forward", "self", if_outermost)
    group_class = importlib.import_module(f"{_PACKAGE}._fsdp_param_group").FSDPParamGroup
    before(group_class, "pre_forward", "self", if_interrupted)
