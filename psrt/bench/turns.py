"""Timing collectives that take turns, so that all meet the same conditions."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist

_WARM_UP = 2


def take_turns(
    contenders: Mapping[str, Callable[[], object]],
    repeats: int,
    before: Callable[[], object] = lambda: None,
    after: Callable[[str], object] = lambda name: None,
) -> dict[str, list[float]]:
    """The slowest rank's seconds in each turn."""
    seconds = defaultdict(list)
    for _ in range(_WARM_UP + repeats):
        for name, contender in contenders.items():
            before()
            dist.barrier()
            started = time.perf_counter()
            contender()
            slowest = torch.tensor(time.perf_counter() - started)
            dist.all_reduce(slowest, dist.ReduceOp.MAX)
            seconds[name].append(float(slowest))
            after(name)
    return {name: times[_WARM_UP:] for name, times in seconds.items()}
