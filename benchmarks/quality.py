"""Held-out loss after equal steps, beside uncompressed training with the same hyperparameters, batches and seeds.

A contender is a codec spec, with ` uncorrected` after it for PSRT_NOISE_CORRECTION=0.
Four workers train, with 20 steps of warm-up and a linear decay over the last 40%.
"""

import argparse
import itertools
import json
import os
import statistics
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks import cluster
from benchmarks.network import bits_per_second

_UNCORRECTED = " uncorrected"
_WARM_UP, _DECAY_SHARE = 20, 0.4

Run = tuple[str, float, str, int]  # task, learning rate, contender and seed


def _train(name: str, rate: float, spec: str, seed: int) -> float:
    import torch
    import torch.distributed as dist

    import psrt.torch as ps
    from benchmarks.quality_tasks import TASKS

    recipe, rank = TASKS[name], dist.get_rank()
    task = recipe.task()
    network = task.model(seed)
    model = ps.DistributedDataParallel(network, compression=spec)
    optimizers = recipe.optimizers(network, rate)

    def schedule(step: int) -> float:
        return min((step + 1) / _WARM_UP, 1, (1 - step / recipe.steps) / _DECAY_SHARE)

    schedulers = [torch.optim.lr_scheduler.LambdaLR(optimizer, schedule) for optimizer in optimizers]
    for _, loss in zip(range(recipe.steps), task.losses(model, rank, seed), strict=False):
        loss.backward()
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            scheduler.step()
        network.zero_grad()
    total = torch.tensor(task.held_out_loss(network.eval(), slice(rank, None, dist.get_world_size())))
    dist.all_reduce(total)
    return float(total) / dist.get_world_size()


def _measure(runs: list[Run], hosts: cluster.Cluster) -> dict[Run, float]:
    losses: dict[Run, float] = {}
    for is_off in (False, True):
        if own := [run for run in runs if run[2].endswith(_UNCORRECTED) == is_off]:
            plain = [(task, rate, spec.removesuffix(_UNCORRECTED), seed) for task, rate, spec, seed in own]
            with mock.patch.dict(os.environ, PSRT_NOISE_CORRECTION=str(int(not is_off))):
                found = hosts.run("benchmarks.quality", ["--runs", json.dumps(plain)])
            losses |= dict(zip(own, found, strict=True))
    return losses


def _report(losses: dict[Run, float], task: str, rate: float, options: argparse.Namespace) -> None:
    dense = [losses[task, rate, "none", seed] for seed in options.seeds]
    print(f"{task}, at a rate of {rate:g}: {statistics.median(dense):.3f} ({min(dense):.3f} to {max(dense):.3f})")
    for contender in options.contenders:
        gaps = [losses[task, rate, contender, seed] - own for seed, own in zip(options.seeds, dense, strict=True)]
        print(
            f"  {contender:<27} {statistics.median(gaps):+.3f}  ({' '.join(f'{gap:+.3f}' for gap in gaps)})", flush=True
        )


def _numbers(kind: Any) -> Any:
    return lambda text: list(map(kind, text.split(",")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contenders", nargs="*", default=["rotate", "rotate:bits=1", f"rotate:bits=1{_UNCORRECTED}"])
    parser.add_argument("--tasks", type=_numbers(str), default=["short"], help="see benchmarks/quality_tasks.py")
    parser.add_argument("--shares", type=_numbers(float), default=[1, 0.5], help="of each task's learning rate")
    parser.add_argument("--seeds", type=_numbers(int), default=[0, 1, 2])
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--rate", type=bits_per_second, default=50e6, help="of the links, for the contender auto")
    parser.add_argument(
        "--results", type=Path, help="a file of JSON lines that keeps finished runs of these workers, to resume from"
    )
    parser.add_argument("--runs", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_intermixed_args()
    if cluster.is_worker():
        return cluster.work(lambda: [_train(*run) for run in options.runs])
    from benchmarks.quality_tasks import TASKS

    for task in options.tasks:
        TASKS[task].task().model(0)  # the test hosts reach no hub, so they need it in the cache
    os.environ["HF_HUB_OFFLINE"] = "1"
    lines = options.results.read_text().splitlines() if options.results and options.results.exists() else []
    losses: dict[Run, float] = {tuple(run): loss for *run, loss in map(json.loads, lines)}
    for task in options.tasks:
        rates, specs = [share * TASKS[task].rate for share in options.shares], {"none", *options.contenders}
        missing = sorted(set(itertools.product([task], rates, specs, options.seeds)) - losses.keys())
        losses |= _measure([run for run in missing if run[2] != "auto"], cluster.Cluster(options.workers, 1, 0, None))
        slow_links = cluster.Cluster(options.workers, options.workers, 0, options.rate)
        losses |= _measure([run for run in missing if run[2] == "auto"], slow_links)
        if options.results:
            options.results.write_text("".join(f"{json.dumps([*run, loss])}\n" for run, loss in losses.items()))
        for rate in rates:
            _report(losses, task, rate, options)


if __name__ == "__main__":
    main()
