"""Takes up stock DDP models.

A model gets its name in the first backward pass that communicates. Those come in one order on all ranks, or stock torch
would mix up their gradients. Constructors and forward passes need not.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from psrt.torch import _compat
from psrt.torch._adapters import ddp as hook
from psrt.torch._adoption import models, optimizers, presence
from psrt.torch._c10d.backend import group_of
from psrt.torch._patches import ddp_broadcast, ddp_comm_hooks, ddp_forward
from psrt.torch._replica.copies import same_everywhere
from psrt.torch._runtime import sessions

Hook = Callable[[Any, dist.GradBucket], torch.futures.Future[torch.Tensor]]


class _Adopted:
    def __init__(self, model: DistributedDataParallel) -> None:
        self._model, self.state = weakref.ref(model), hook.HookState(None)
        self._name = f"DistributedDataParallel({type(model.module).__name__})"
        self.send: Callable[[dist.GradBucket], torch.futures.Future[torch.Tensor]] = self._send_first

    def leave_alone(self, model: DistributedDataParallel, reason: str) -> None:
        models.leave_alone(self._name, reason, model.process_group.rank() == 0)

    def attach(self, model: DistributedDataParallel) -> None:
        group = model.process_group
        # Calls are in one order only within a group.
        series = "" if group is dist.group.WORLD else f" in group {group.group_name}"
        self.state.synchronizer = hook.synchronizer_of(model, *models.settings_for(model), model.module, series)
        hook.start(self.state)
        models.announce(self.state.synchronizer, self._name, model.module, group)

    def _send_first(self, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        model = self._model()
        assert model is not None
        self.send = functools.partial(hook.through_torch, self.state, model.process_group)
        if objection := models.objection_to_job():
            self.leave_alone(model, objection)
        elif models.is_free(model, model.parameters()):
            self.attach(model)
            self.send = functools.partial(hook.psrt_hook, self.state)
        return self.send(bucket)


def psrt_hook(adopted: _Adopted, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    return adopted.send(bucket)


_hooked: "weakref.WeakKeyDictionary[DistributedDataParallel, _Adopted]" = weakref.WeakKeyDictionary()


def _own_hook(name: str) -> str:
    return f"it has its own comm hook, {name}. Remove that to use psrt"


def _objection(model: DistributedDataParallel, may_wait: bool) -> str:
    if name := _compat.comm_hook_of(model):
        return _own_hook(name)
    if not _compat.ranks_of(model.process_group):
        return "its process group is not one of torch.distributed's own"
    of_job = models.objection_to_job() if may_wait or not sessions.is_starting() else ""
    return of_job or models.objection_to_parameters(_compat.reduced_parameters(model))


def _on_training(model: DistributedDataParallel) -> None:
    if models.is_new(model) and not isinstance(model, _compat.Ddp) and models.is_free(model, model.parameters()):
        adopted, has_no_buckets = _Adopted(model), _compat.uses_python_reducer(model)
        if objection := _objection(model, may_wait=has_no_buckets):
            adopted.leave_alone(model, objection)
        elif has_no_buckets:
            hook.register(model, adopted.state)
            adopted.attach(model)
        else:
            hook.register(model, adopted.state, (adopted, psrt_hook))
            _compat.hide_comm_hook(model)
            _hooked[model] = adopted
    optimizers.before_pass()


def _takes_late_hook(model: DistributedDataParallel, state: Any, own: Hook) -> bool:
    """DDP takes one hook, and has psrt's by now, which passes the buckets on."""
    if (adopted := _hooked.pop(model, None)) is None:
        return False
    if adopted.state.synchronizer and adopted.state.synchronizer.model_steps:
        adopted.state.synchronizer.model_steps.finish()
    adopted.leave_alone(model, _own_hook(getattr(own, "__qualname__", repr(own))))
    adopted.send, adopted.state.synchronizer = functools.partial(own, state), None
    return True


def _equal_already(module: torch.nn.Module, tensors: dict[str, torch.Tensor], group: dist.ProcessGroup) -> set[str]:
    """On a slow link, one copy of a frozen base model takes as long as thousands of steps."""
    if not (models.is_wanted(module) and (ranks := _compat.ranks_of(group))):
        return set()
    presence.give_up_on_absentees(ranks)
    if models.objection_to_job() or not sessions.current().engine.config.uses_servers:
        return set()
    own = group_of(group)
    own.timeout = _compat.timeout_of(group) or None
    return same_everywhere(own, sessions.current().next_name(f"initial weights{own.series}"), tensors)


def watch() -> None:
    ddp_forward.when_training(_on_training)
    ddp_broadcast.leave_out(_equal_already)
    ddp_comm_hooks.divert(_takes_late_hook)
