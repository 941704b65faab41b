"""Attaching to a script that does not mention psrt: under `psrt exec`, `PSRT_EXEC=1` or `psrt.attach()`."""

import contextlib
import importlib
import os
import socket
import sys
from typing import TYPE_CHECKING

from psrt import log
from psrt.errors import SetupError
from psrt_autoload import OUTCOMES, VARIABLE, is_active
from psrt_autoload.imports import when_imported

if TYPE_CHECKING:
    from psrt.config import Config

__all__ = ["VARIABLE", "is_active"]

_ONE_PROCESS = (
    "It attaches to torch's DistributedDataParallel and to fully_shard, which frameworks use only in a job of several "
    "processes"
)
_BY_HAND = (
    "The script seems to average gradients with collectives of its own. psrt compresses those only between machines, "
    "and on a parameter's .grad itself. Otherwise wrap the model in DistributedDataParallel, or the optimizer in "
    "psrt.torch.DistributedOptimizer"
)
_FSDP1 = (
    "The model uses FSDP1 (FullyShardedDataParallel): use fully_shard, which is fsdp_version: 2 in Accelerate and "
    "Trainer"
)
_DEEPSPEED = "DeepSpeed averages the gradients itself: use DDP or fully_shard"
_RAY = "Ray starts its workers elsewhere: give them runtime_env={'env_vars': {'PSRT_EXEC': '1'}}"


def attach(compression: str | None = None, pace: object = None) -> None:
    """Does what `psrt exec` does, for this process and those that it starts. Call it before building the model."""
    if compression is not None:
        importlib.import_module("psrt.planner.setting").check_setting(compression, "compression")
        os.environ["PSRT_COMPRESSION"] = compression
    if pace is not None:
        importlib.import_module("psrt.planner.setting").check_pace(str(pace), "pace")
        os.environ["PSRT_PACE"] = str(pace)
    os.environ[VARIABLE] = "1"
    when_imported("torch", lambda _: importlib.import_module("psrt.torch._adoption.watching").adopt_all())


def report_outcome() -> None:
    """This process has said what became of its model, so `psrt exec` need not."""
    if name := os.environ.get(OUTCOMES):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.sendto(b"1", socket.MSG_DONTWAIT, f"\0{name}")


def say_nothing_was_found(uses_fsdp1: bool = False, has_other_ranks: bool = False) -> None:
    """With the likeliest reason, and the way forward."""
    reasons = {
        _FSDP1: uses_fsdp1,
        _DEEPSPEED: "deepspeed.runtime.engine" in sys.modules,
        _BY_HAND: has_other_ranks,
        _RAY: "ray" in sys.modules,
        _ONE_PROCESS: True,
    }
    log.configure(log.logger.level)
    log.logger.warning(
        "found nothing to attach to, so no gradient goes through psrt. %s", max(reasons, key=reasons.__getitem__)
    )


def refuse_elasticity(config: "Config") -> None:
    if config.min_workers:
        raise SetupError(
            "psrt exec and psrt.integrations train on a fixed set of ranks: unset PSRT_MIN_WORKERS and let torchrun "
            "restart the job, or write the loop with psrt.torch.elastic.State"
        )
