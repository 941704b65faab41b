"""Watches for a script's process group, and from then on for its models."""

import functools
import importlib
import os
import weakref
from typing import Any

import torch
import torch.distributed as dist

from psrt import _exec, config
from psrt.torch import _compat
from psrt.torch._adapters.model_steps import pace_of_model
from psrt.torch._adoption import by_hand, ddp, fully_shard, models, optimizers, presence
from psrt.torch._adoption.report import REPORT
from psrt.torch._patches import default_group
from psrt.torch._runtime import sessions
from psrt.torch._runtime.meeting import Meeting
from psrt.torch._synchronizer import distributed_checkpoints
from psrt.worker import early
from psrt_autoload import OUTCOMES
from psrt_autoload.imports import when_imported

_groups_seen: "weakref.WeakSet[dist.ProcessGroup]" = weakref.WeakSet()


def adopt(model: torch.nn.Module, compression: Any, pace: Any = None) -> None:
    """Once it has been wrapped or sharded, and trains. Every rank calls it, after `init_process_group`."""
    pace_of_model(pace)
    models.wanted[model] = compression, pace
    _on_process_group()


@functools.cache
def adopt_all() -> None:
    """Before the script has made a model."""
    optimizers.watch_construction()
    REPORT.watch_steps()
    if os.environ.get("PSRT_PACE"):
        when_imported("transformers.trainer", _merge_at_trainers_end)
    default_group.after_start(_on_process_group)
    if dist.is_initialized():
        _on_process_group()


def _merge_at_trainers_end(trainer_module: Any) -> None:
    trainer_module.DEFAULT_CALLBACKS.append(importlib.import_module("psrt.torch._adapters.trainer").MergingCallback)


def _on_process_group() -> None:
    """All ranks come here, but perhaps hours apart, and only some may have a model."""
    if (world := dist.group.WORLD) is None or world in _groups_seen:
        return
    _groups_seen.add(world)
    _exec.refuse_elasticity(settings := config.for_worker())
    if settings.describes_a_job:
        # `psrt exec` has joined the job of psrt's own launcher already, so a process that has not is a rank's child.
        if early.has_joined() or OUTCOMES not in os.environ:
            sessions.start().ask_for_patience(_compat.timeout_of(world))
    elif dist.get_backend() not in models.BACKENDS_WITHOUT_A_STORE:
        presence.announce()
        meeting = Meeting(_compat.store_for_another_thread(), dist.get_rank(), dist.get_world_size())
        sessions.start_beside_script(meeting, _compat.timeout_of(world) or settings.timeout)
    REPORT.note_rank()
    _watch_models()
    if _exec.is_active():
        by_hand.watch()


@functools.cache
def _watch_models() -> None:
    ddp.watch()
    fully_shard.watch()
    optimizers.watch_scalers()
    distributed_checkpoints.install()
    default_group.before_end(_finish)


def _finish() -> None:
    sessions.end_start()
    REPORT.finish()
