"""psrt for PyTorch. docs/api.md is the reference."""

import sys

from psrt import _exec
from psrt.protocol.progress import CodecStats
from psrt.sync.policy import Async, FirstK, LocalSteps
from psrt.torch import compression, cross_barrier, elastic, ops, parallel
from psrt.torch._adapters.ddp import register_hook
from psrt.torch._adapters.model_steps import finish_all as finish
from psrt.torch._adapters.paced_optimizer import DistributedOptimizer
from psrt.torch._adoption import watching as _watching
from psrt.torch._c10d.broadcasts import broadcast_object, broadcast_optimizer_state, broadcast_parameters
from psrt.torch._c10d.gathers import allgather_object
from psrt.torch._c10d.join import join
from psrt.torch._c10d.lifecycle import (
    barrier,
    get_pushpull_speed,
    init,
    local_rank,
    local_size,
    rank,
    resume,
    shutdown,
    size,
    stats,
    suspend,
)  # fmt: skip
from psrt.torch._sync_batch_norm import SyncBatchNorm
from psrt.torch.compression import Compression
from psrt.torch.cross_barrier import CrossBarrier
from psrt.torch.ops import (
    allgather,
    byteps_push_pull,
    declare,
    poll,
    push_pull,
    push_pull_async,
    push_pull_async_inplace,
    push_pull_inplace,
    synchronize,
)
from psrt.torch.parallel import DistributedDataParallel
from psrt.worker.stats import Stats

# Models and optimizers that earlier releases pickled whole name these modules.
for _new, _olds in {
    "psrt.sync.policy": "_paces _relaxed _relaxed.paces",
    "psrt.torch._adapters.ddp": "_hook _ddp _ddp.hook",
    "psrt.torch._adapters.wrapping": "_wrapping _optim _optim.wrapping",
    "psrt.torch._sync_batch_norm": "_c10d.sync_batch_norm",
}.items():
    sys.modules.update({f"{__name__}.{_old}": sys.modules[_new] for _old in _olds.split()})

if _exec.is_active():
    _watching.adopt_all()

__all__ = [
    "Async",
    "CodecStats",
    "Compression",
    "CrossBarrier",
    "DistributedDataParallel",
    "DistributedOptimizer",
    "FirstK",
    "LocalSteps",
    "Stats",
    "SyncBatchNorm",
    "allgather",
    "allgather_object",
    "barrier",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "byteps_push_pull",
    "compression",
    "cross_barrier",
    "declare",
    "elastic",
    "finish",
    "get_pushpull_speed",
    "init",
    "join",
    "local_rank",
    "local_size",
    "ops",
    "parallel",
    "poll",
    "push_pull",
    "push_pull_async",
    "push_pull_async_inplace",
    "push_pull_inplace",
    "rank",
    "register_hook",
    "resume",
    "shutdown",
    "size",
    "stats",
    "suspend",
    "synchronize",
]
