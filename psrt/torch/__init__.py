"""psrt for PyTorch. docs/api.md is the reference."""

from psrt.torch._broadcasts import broadcast_parameters
from psrt.torch._lifecycle import barrier, init, local_rank, local_size, rank, shutdown, size, stats
from psrt.torch.compression import Compression
from psrt.torch.ops import (
    byteps_push_pull,
    poll,
    push_pull,
    push_pull_async,
    push_pull_async_inplace,
    push_pull_inplace,
    synchronize,
)
from psrt.torch.parallel import DistributedDataParallel
from psrt.worker.stats import Stats

__all__ = [
    "Compression",
    "DistributedDataParallel",
    "Stats",
    "barrier",
    "broadcast_parameters",
    "byteps_push_pull",
    "init",
    "local_rank",
    "local_size",
    "poll",
    "push_pull",
    "push_pull_async",
    "push_pull_async_inplace",
    "push_pull_inplace",
    "rank",
    "shutdown",
    "size",
    "stats",
    "synchronize",
]
