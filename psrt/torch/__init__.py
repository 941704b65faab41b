"""psrt for PyTorch. docs/api.md is the reference."""

import sys

from psrt import _exec
from psrt.protocol.progress import CodecStats
from psrt.torch import compression, cross_barrier, elastic, ops, parallel
from psrt.torch._adoption import watching as _watching
from psrt.torch._c10d.broadcasts import broadcast_object, broadcast_optimizer_state, broadcast_parameters
from psrt.torch._c10d.gathers import allgather, allgather_object
from psrt.torch._c10d.join import join
from psrt.torch._c10d.sync_batch_norm import SyncBatchNorm
from psrt.torch._ddp.hook import register_hook
from psrt.torch._optim.optimizer import DistributedOptimizer
from psrt.torch._relaxed.paces import Async, FirstK, LocalSteps
from psrt.torch._runtime.lifecycle import (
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
)
from psrt.torch.compression import Compression
from psrt.torch.cross_barrier import CrossBarrier
from psrt.torch.ops import (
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

# Models and optimizers that version 0.1.0 pickled whole name these modules.
for _old, _new in {
    "_hook": "_ddp.hook",
    "_paces": "_relaxed.paces",
    "_sync_batch_norm": "_c10d.sync_batch_norm",
    "_wrapping": "_optim.wrapping",
}.items():
    sys.modules[f"{__name__}.{_old}"] = sys.modules[f"{__name__}.{_new}"]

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
