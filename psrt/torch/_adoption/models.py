"""Which of a script's models psrt takes up, and what it does for each."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from psrt import _exec
from psrt.errors import SetupError
from psrt.log import logger
from psrt.tables import size
from psrt.torch import _compat
from psrt.torch._adoption import optimizers
from psrt.torch._adoption.report import REPORT
from psrt.torch._autograd.hooks import forget_dropped_ddp
from psrt.torch._replica.choice import Choice, choose_for_gradients, choose_for_model
from psrt.torch._replica.table import Table
from psrt.torch._runtime import sessions
from psrt.torch._synchronizer import carried_state
from psrt.torch._synchronizer.synchronizer import Synchronizer, owner_of

BACKENDS_WITHOUT_A_STORE = "fake", "mpi"

wanted: "weakref.WeakKeyDictionary[torch.nn.Module, tuple[Any, Any]]" = weakref.WeakKeyDictionary()  # codec, pace
_seen: "weakref.WeakSet[torch.nn.Module]" = weakref.WeakSet()
_adopted: "weakref.WeakSet[Synchronizer]" = weakref.WeakSet()


def was_found(model: torch.nn.Module) -> bool:
    return any(module is model for seen in _seen for module in seen.modules())


def is_wanted(model: torch.nn.Module) -> bool:
    return _exec.is_active() or any(module in wanted for module in model.modules())


def is_new(model: torch.nn.Module) -> bool:
    """Whether it is for psrt to look at, which it does once."""
    if model in _seen or not is_wanted(model):
        return False
    _seen.add(model)
    optimizers.note_forward(model)
    REPORT.note_model()
    return True


def is_free(model: torch.nn.Module, parameters: Iterable[torch.Tensor], even_frozen: bool = False) -> bool:
    """A new wrapper takes over from one that was adopted, but not from one that the script has set up itself."""
    forget_dropped_ddp(trained := [parameter for parameter in parameters if parameter.requires_grad or even_frozen])
    are_models = {owner.table.is_model for owner in map(owner_of, trained) if owner and owner not in _adopted}
    if False in are_models and any(module in wanted for module in model.modules()):
        raise SetupError(
            "psrt's callback or strategy averages the gradients, so it cannot train with DistributedOptimizer: "
            "use one of the two"
        )
    return bool(trained) and not are_models


def objection_to_job() -> str:
    """Waits until psrt has started, or failed to."""
    if failure := sessions.failure_to_start():
        return f"psrt could not start: {failure}"
    if (backend := dist.get_backend()) in BACKENDS_WITHOUT_A_STORE and not sessions.is_running():
        return f"psrt does not work beside the backend {backend}"
    engine = sessions.current().engine if sessions.is_running() else None
    if engine is None or (engine.rank, engine.size) != (dist.get_rank(), dist.get_world_size()):
        return "torch's default process group has other ranks than the job that psrt started with"
    return ""


def objection_to_parameters(parameters: Iterable[torch.Tensor]) -> str:
    for values in (_compat.local_part(parameter) for parameter in parameters if parameter.requires_grad):
        if values.element_size() == 1 or _compat.wraps_other_tensors(values):
            return f"psrt cannot send the gradient of a {type(values).__name__} of {values.dtype}"
    return ""


def settings_for(model: torch.nn.Module) -> tuple[Choice, Any]:
    compression, pace = next((wanted[module] for module in model.modules() if module in wanted), (None, None))
    is_unset = compression is None and "PSRT_COMPRESSION" not in sessions.current().engine.config.given
    return choose_for_model("auto") if is_unset else choose_for_gradients(compression), pace


def leave_alone(name: str, reason: str, is_speaker: bool) -> None:
    if is_speaker:
        logger.warning("not attached to %s, so its gradients travel as without psrt: %s", name, reason)


def announce(owner: Synchronizer, name: str, module: torch.nn.Module, group: dist.ProcessGroup) -> None:
    """`group` is the one that would have averaged them."""
    table, trained = owner.table, owner.table.trained()
    dense = size(sum(parameter.numel() * parameter.element_size() for parameter in trained))
    ranks = len(table.holders.members)
    table.announce(f"attached to {name}: {len(trained)} trained tensors, {dense}, on {ranks} ranks")
    carried_state.stop_carrying(module)  # the optimizer's dictionary does, so that files of weights stay as they were
    _adopted.add(owner)
    sessions.current().ends_with_the_others |= ranks == table.engine.size
    torchs_group = weakref.ref(group)
    owner.after_steps += [REPORT.follow(), lambda stepped: _take_timeout(stepped.table, torchs_group())]
    _take_timeout(table, group)
    optimizers.follow(owner)


def _take_timeout(table: Table, torchs_group: dist.ProcessGroup | None) -> None:
    """At every step, since a script may allow the first one longer, or a checkpoint."""
    if torchs_group is not None and "PSRT_TIMEOUT" not in table.engine.config.given:
        siblings = [table.sharding.siblings] if table.sharding else []
        for group in (table.group, table.holders, *siblings):
            group.timeout = _compat.timeout_of(torchs_group) or group.timeout
