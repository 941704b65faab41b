"""Puts psrt's hook on stock DDP and HSDP models when they start to train, by when any hook of their own is in place."""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

from psrt import _exec, config
from psrt.errors import SetupError
from psrt.log import logger
from psrt.tables import size
from psrt.torch import _compat
from psrt.torch._adoption import optimizers
from psrt.torch._c10d.backend import group_of
from psrt.torch._codecs import carried_state, distributed_checkpoints
from psrt.torch._codecs.choice import Choice, choose_for_gradients, choose_for_model
from psrt.torch._ddp.hook import HookState, register_with_ddp
from psrt.torch._gradients.copies import same_everywhere
from psrt.torch._gradients.gradients import Gradients, owner_of
from psrt.torch._optim.averager import forget_dropped_ddp
from psrt.torch._runtime import sessions
from psrt.torch._sharded import fsdp

_OTHER_RANKS = "torch's default process group has other ranks than the job that psrt started with"

_wanted: "weakref.WeakKeyDictionary[torch.nn.Module, Any]" = weakref.WeakKeyDictionary()  # with the compression
_seen: "weakref.WeakSet[torch.nn.Module]" = weakref.WeakSet()
_adopted: "weakref.WeakSet[Gradients]" = weakref.WeakSet()
_hook_states: "weakref.WeakKeyDictionary[DistributedDataParallel, HookState]" = weakref.WeakKeyDictionary()
_on_first_model: list[Callable[[], None]] = []


def adopt(model: torch.nn.Module, compression: Any) -> None:
    """Once it has been wrapped or sharded, and trains. Every rank calls it, after `init_process_group`."""
    _wanted[model] = compression
    _on_process_group()


def was_found(model: torch.nn.Module) -> bool:
    return any(module is model for seen in _seen for module in seen.modules())


def adopt_all() -> None:
    """Before the script has made anything."""
    optimizers.watch_construction()
    _compat.after_default_group_starts(_on_process_group)
    _on_first_model.append(register_optimizer_step_post_hook(_after_step).remove)


@torch.compiler.disable
def _after_step(*_: object) -> None:
    """So that a long run does not hear it only at its end. Not before the step, whose closure may run the model."""
    if _on_first_model and not _compat.is_priming_optimizer():
        _on_first_model.clear()
        _exec.report_outcome()
        if not sessions.has_wrappers() and (not dist.is_initialized() or dist.get_rank() == 0):
            logger.warning(_exec.NOTHING_FOUND)


def _on_process_group() -> None:
    """All ranks are here together. Only some may have a model, or reach it at the same time."""
    _exec.refuse_elasticity(settings := config.for_worker())
    # Under psrt's launchers `psrt exec` has joined the job already, so a process that has not is a rank's child.
    if sessions.is_running() or not (_exec.is_active() and settings.describes_a_job):
        sessions.start().has_wrapped = True
    _watch_models()


def _is_the_job() -> bool:
    """Whether torch's default group has the ranks with which psrt started."""
    engine = sessions.current().engine if sessions.is_running() else None
    return engine is not None and (engine.rank, engine.size) == (dist.get_rank(), dist.get_world_size())


@functools.cache
def _watch_models() -> None:
    """Not before there is a job: the imports are slow, and a data loader's processes have no use for them."""
    _compat.when_ddp_trains(_on_ddp)
    _compat.before_ddp_broadcasts_weights(_equal_already)
    _compat.count_active_ranks_for(_hook_states.get)
    _compat.before_comm_hook_is_registered(_refuse_late_hook)
    optimizers.watch_scalers()
    _compat.before_fsdp_forward(_on_fsdp)
    distributed_checkpoints.install()
    distributed_checkpoints.before_helpers.append(_on_checkpoint)


def _is_wanted(model: torch.nn.Module) -> bool:
    return _exec.is_active() or any(module in _wanted for module in model.modules())


def _is_new(model: torch.nn.Module) -> bool:
    """Whether it is for psrt to look at, which it does once."""
    if model in _seen or not _is_wanted(model):
        return False
    _seen.add(model)
    if not (trained := [parameter for parameter in model.parameters() if parameter.requires_grad]):
        return False
    _exec.report_outcome()
    while _on_first_model:
        _on_first_model.pop()()
    forget_dropped_ddp(trained)
    # A new wrapper takes over from one that was adopted, but not from one that the script has set up itself.
    kinds = {owner.kind for owner in map(owner_of, trained) if owner and owner not in _adopted}
    if "optimizer" in kinds and any(module in _wanted for module in model.modules()):
        raise SetupError(
            "psrt's callback or strategy averages gradients in lockstep, so it cannot train with DistributedOptimizer: "
            "use one of the two"
        )
    return not kinds


def _choice(model: torch.nn.Module, named_parameters: Iterable[tuple[str, torch.Tensor]]) -> Choice:
    compression = next((_wanted[module] for module in model.modules() if module in _wanted), None)
    if compression is None and "PSRT_COMPRESSION" not in sessions.current().engine.config.given:
        return choose_for_model("auto")
    return choose_for_gradients(compression).fitted_to(named_parameters)


def _leave_alone(name: str, reason: str, group: dist.ProcessGroup | None = None) -> None:
    if dist.get_rank(group) == 0:
        logger.warning("not attached to %s, so its gradients travel as without psrt: %s", name, reason)


def _announce(gradients: Gradients, name: str, module: torch.nn.Module) -> None:
    trained = [parameter for parameter in gradients.names if parameter.requires_grad]
    dense = size(sum(parameter.numel() * parameter.element_size() for parameter in trained))
    gradients.log(
        f"attached to {name}: {len(trained)} trained tensors, {dense}, on {len(gradients.holders.members)} ranks"
    )
    carried_state.stop_carrying(module)  # the optimizer's dictionary does, so that files of weights stay as they were
    _adopted.add(gradients)
    _keep_longer_timeout(gradients)
    optimizers.follow(gradients)


def _keep_longer_timeout(gradients: Gradients) -> None:
    """A script raises it for a rank that evaluates or saves alone."""
    settings, seconds = gradients.group.engine.config, _compat.timeout_of(dist.group.WORLD)
    if seconds > settings.timeout and "PSRT_TIMEOUT" not in settings.given:
        for group in (
            gradients.group,
            gradients.holders,
            *([gradients.sharding.siblings] if gradients.sharding else ()),
        ):
            group.timeout = seconds


def _on_ddp(model: DistributedDataParallel) -> None:
    if _is_new(model) and not isinstance(model, _compat.Ddp):
        name = f"DistributedDataParallel({type(model.module).__name__})"
        if hook := _compat.comm_hook_of(model):
            _leave_alone(name, f"it has its own comm hook, {hook}. Remove that to use psrt", model.process_group)
        elif not _is_the_job():
            _leave_alone(name, _OTHER_RANKS, model.process_group)
        else:
            reduced = (item for item in model.module.named_parameters() if item[0] not in model.parameters_to_ignore)
            gradients = register_with_ddp(model, _choice(model, reduced), model.module)
            _hook_states[model] = _compat.take_hook_state(model)
            _announce(gradients, name, model.module)
    optimizers.before_pass()


def _refuse_late_hook(model: DistributedDataParallel) -> None:
    if model in _hook_states:
        raise SetupError(
            "DDP takes one comm hook, and psrt attached its own when this model began to train: "
            "register the script's before the first forward pass, or remove it"
        )


def _equal_already(module: torch.nn.Module, tensors: dict[str, torch.Tensor], group: dist.ProcessGroup) -> set[str]:
    """On a slow link, one copy of a frozen base model takes as long as thousands of steps."""
    if not (_is_wanted(module) and _is_the_job() and sessions.current().engine.config.uses_servers):
        return set()
    own = group_of(group)
    own.timeout = _compat.timeout_of(group) or None
    return same_everywhere(own, sessions.current().next_name(f"initial weights{own.series}"), tensors)


def _objection_to_sharded(model: torch.nn.Module) -> str:
    if not _is_the_job():
        return _OTHER_RANKS
    if _compat.has_all_reduce_hook(model):
        return "it has its own all-reduce hook, which would no longer see the mean. Remove that to use psrt"
    if not any(group is not None and group.size() > 1 for group in _compat.replicate_groups(model)):
        return 'its mesh has no replicate dimension. Use ("replicate", "shard"), of shape (machines, ranks on each)'
    meshes = {getattr(parameter, "device_mesh", None) for parameter in model.parameters()}
    if max(mesh.size() for mesh in meshes if mesh is not None) < dist.get_world_size():
        return "only some ranks hold it, as in a pipeline. Call psrt.torch.register_hook on every stage"
    return ""


def _on_fsdp(root: torch.nn.Module | None) -> None:
    """`root` is given in its first forward pass."""
    if root is not None and _is_new(root):
        name = type(root).__name__
        if objection := _objection_to_sharded(root):
            _leave_alone(name, objection)
        else:
            _announce(fsdp.average_shards(root, _choice(root, root.named_parameters())), name, root)
    optimizers.before_pass()


def _on_checkpoint(model: torch.nn.Module) -> None:
    """A shard's state is saved under a key that only an attached model knows."""
    _on_fsdp(root if _compat.is_fully_sharded(root := _compat.uncompiled(model)) else None)
