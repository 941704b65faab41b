"""The training script of `benchmarks.full_sharding`. It uses only torch's own means, and prints its figures as JSON."""

import argparse
import itertools
import json
import resource
import statistics
import time
import warnings
from collections.abc import Iterator
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

from benchmarks.network import bytes_transmitted
from benchmarks.quality_tasks import Characters, TopicsWithLora
from benchmarks.slow_link_tasks import Characters as WideCharacters

_LATE = 2  # steps that no figure counts


class Layers:
    """Of 4 MiB each. Each is made only when the one before it has been sharded."""

    def __init__(self, count: int) -> None:
        self._count = count

    def model(self, seed: int) -> nn.Module:
        return nn.Sequential(*(cast(nn.Module, fully_shard(nn.Linear(1024, 1024))) for _ in range(self._count)))

    def losses(self, model: nn.Module, rank: int, seed: int) -> Iterator[torch.Tensor]:
        return (model(torch.ones(1, 1024)).sum() for _ in itertools.count())

    def held_out_loss(self, model: nn.Module, share: slice) -> float:
        return 0.0


def _train(task: Any, options: argparse.Namespace, seed: int) -> dict[str, float]:
    network = model = task.model(seed)
    trained = [p for p in network.parameters() if p.requires_grad]
    if options.way == "zero":
        model = nn.parallel.DistributedDataParallel(network)
        optimizer: Any = ZeroRedundancyOptimizer(trained, torch.optim.AdamW, lr=2e-3)
    else:
        if options.way == "fsdp":
            layers = [m for m in network.modules() if type(m).__name__.endswith("Layer")]
            for module in (*layers, network):
                fully_shard(module)
        optimizer = torch.optim.AdamW([p for p in network.parameters() if p.requires_grad], 2e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda n: min((n + 1) / 20, 1, 2.5 * (1 - n / options.steps))
    )
    moments, counters = [], []
    for loss in itertools.islice(task.losses(model, dist.get_rank(), seed), options.steps):
        loss.backward()
        for parameter in trained if options.way == "by-hand" else ():
            dist.all_reduce(parameter.grad, dist.ReduceOp.AVG)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        moments.append(time.perf_counter())
        counters.append(bytes_transmitted())
    late = len(moments) - 1 - _LATE
    own = [
        (counters[-1] - counters[_LATE]) / late,
        task.held_out_loss(network, slice(dist.get_rank(), 480, dist.get_world_size())) if options.steps > 100 else 0,
        1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
    ]
    dist.all_reduce(means := torch.tensor(own, dtype=torch.float64), dist.ReduceOp.AVG)
    step = statistics.median(end - start for start, end in itertools.pairwise(moments[_LATE:]))
    return {"step": step, **dict(zip(("bytes", "loss", "peak"), means.tolist(), strict=True))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("way", choices=["fsdp", "zero", "by-hand"])
    parser.add_argument("task", help="transformer, narrow, lora, or a number of layers")
    parser.add_argument("steps", type=int)
    parser.add_argument("seeds", type=int)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*returned a view tensor")  # nothing changes it in place
    dist.init_process_group("gloo")
    tasks = {"transformer": WideCharacters, "narrow": Characters, "lora": TopicsWithLora}
    task = tasks[options.task]() if options.task in tasks else Layers(int(options.task))
    figures = [_train(task, options, seed) for seed in range(options.seeds)]
    if dist.get_rank() == 0:
        print(f"figures: {json.dumps(figures)}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
