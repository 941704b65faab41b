"""Seconds to the held-out loss that dense lockstep has at step 300, with every exchange from the start on counted.

A contender is `exec` for torch's DDP as under `psrt exec --pace auto`, `auto` for an optimizer with that pace,
`ddp:SPEC` for psrt's DDP, `torchft:STEPS`, or the arguments of LocalSteps and a spec, as in
`steps=8,fragments=8,delay=2:rotate:bits=1`. `@80` after it adds that many milliseconds to the first host's round trips.
`free` is the same workers with no exchange, for dense's steps.
Each worker takes the loss of its `state_dict()`, on a quarter of the held-out data, from copies made while it trained.
"""

import argparse
import contextlib
import copy
import itertools
import json
import math
import os
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import psrt
from benchmarks import cluster
from benchmarks.network import bits_per_second, set_delay
from benchmarks.time_to_loss import Curve, reached

WORKERS = 4
_EVERY = 20


def pace_and_codec(contender: str) -> tuple[Any, str]:
    import psrt.torch as ps

    arguments, _, codec = contender.partition(":")
    if arguments == "auto":
        return "auto", codec or "auto"
    given = {key: json.loads(value) for key, value in (item.split("=") for item in arguments.split(","))}
    return ps.LocalSteps(**given), codec or "none"


@contextlib.contextmanager
def _training(contender: str, network: Any, optimizer: Any) -> Iterator[Any]:
    import torch

    import psrt.torch as ps
    from benchmarks.torchft_peer import diloco

    kind, _, rest = contender.partition(":")
    if kind == "torchft":
        with diloco(network, optimizer, int(rest)):
            yield network
    elif kind == "free":
        yield network
    elif kind == "exec":
        with mock.patch.dict(os.environ):  # for this contender alone
            psrt.attach(pace="auto")
            yield torch.nn.parallel.DistributedDataParallel(network)
    elif kind == "ddp":
        yield ps.DistributedDataParallel(network, compression=rest)
    else:
        pace, codec = pace_and_codec(contender)
        ps.DistributedOptimizer(optimizer, network.named_parameters(), codec, pace=pace)
        yield network
        optimizer.finish()


def _mean_loss(task: Any, model: Any) -> float:
    import torch
    import torch.distributed as dist

    loss = torch.tensor(task.held_out_loss(model.eval(), slice(dist.get_rank(), None, WORKERS)))
    dist.all_reduce(loss)
    return float(loss) / WORKERS


def _train(task: Any, contender: str, marks: list[list[int]], target: float, options: argparse.Namespace) -> Curve:
    """Copies the weights at the steps in `marks`, and stops after the first list of them that reaches `target`."""
    import torch
    import torch.distributed as dist

    contender, _, round_trip = contender.partition("@")
    if round_trip and dist.get_rank() == 0:
        set_delay(cluster.shared_folder(), float(round_trip) / 2)
    network, curve = task.model(options.seeds[0]).train(), Curve()
    judged = copy.deepcopy(network)
    optimizer: Any = torch.optim.AdamW([p for p in network.parameters() if p.requires_grad], options.lr)
    least = options.step_ms / 1000 * (options.slowdown if dist.get_rank() == WORKERS - 1 else 1)
    began = 0.0
    if least:  # after the inner step, and before any exchange
        optimizer.register_step_post_hook(lambda *_: time.sleep(max(0.0, began + least - time.perf_counter())))
    dist.barrier()
    started, step = time.perf_counter(), 0
    with _training(contender, network, optimizer) as model:
        losses = task.losses(model, dist.get_rank(), options.seeds[0])
        for steps in marks:
            copies = []
            for mark in steps:
                while getattr(optimizer, "job_steps", step) < mark:
                    began, step = time.perf_counter(), step + 1
                    next(losses).backward()
                    for group in optimizer.param_groups if options.decay else ():
                        group["lr"] = options.lr * min(1, step / 20, 2 * (1 - (step - 1) / options.steps))
                    optimizer.step()
                    optimizer.zero_grad()
                copies.append((mark, time.perf_counter() - started, copy.deepcopy(network.state_dict())))
            paused = time.perf_counter()
            for mark, seconds, weights in copies:
                judged.load_state_dict(weights)
                curve.append((mark, seconds, _mean_loss(task, judged)))
            started += time.perf_counter() - paused
            if min(loss for *_, loss in curve) <= target:
                break
    if not target:
        curve.append((marks[-1][-1], time.perf_counter() - started, _mean_loss(task, network)))
    return curve


def _work(options: argparse.Namespace) -> dict[str, Curve]:
    from benchmarks.slow_link_tasks import TASKS

    task, steps = TASKS[options.task](), options.steps
    if not options.targets:
        return {name: _train(task, name, [[steps]], 0, options) for name in options.contenders}
    later = (list(range(first, first + 2 * _EVERY, _EVERY)) for first in range(steps + _EVERY, 4 * steps, 2 * _EVERY))
    marks = [[steps // 2, steps - 2 * _EVERY, steps - _EVERY, steps], *later]
    curves = {"free": _train(task, "free", [[int(steps / options.slowdown)]], math.inf, options)}
    return curves | {name: _train(task, name, marks, options.targets[0], options) for name in options.contenders}


def _race(
    options: argparse.Namespace, hosts: cluster.Cluster, seed: int, target: float
) -> dict[str, tuple[float, float]]:
    curves = hosts.run("benchmarks.local_steps", [*sys.argv[1:], f"--seeds={seed}", f"--targets={target}"])
    [(steps, seconds, _)] = curves.pop("free")
    free = options.steps, seconds * options.steps / steps
    return {"free": free, **{name: reached(curve, target) or (math.inf, math.inf) for name, curve in curves.items()}}


def _print(title: str, runs: list[dict[str, tuple[float, float]]]) -> None:
    """Ratios are taken within a run, and then each column's median."""
    print(f"{title}\n{'steps':>65}{'step':>10}{'time':>10}{'of free':>9}{'of the first':>14}")
    for name in runs[0]:
        rows = [
            (*run[name], run[name][1] / run["free"][1], run[name][1] / next(itertools.islice(run.values(), 1, 2))[1])
            for run in runs
        ]
        steps, seconds, of_free, of_first = map(statistics.median, zip(*rows, strict=True))
        print(f"{name:<58}{steps:7.0f}{1000 * seconds / steps:7.0f} ms{seconds:8.1f} s{of_free:8.2f}x{of_first:13.2f}x")
    sys.stdout.flush()


def dense_loss(seed: int, *arguments: str) -> float:
    curves = cluster.Cluster(WORKERS, 1, 0, None).run(
        "benchmarks.local_steps", ["ddp:none", f"--seeds={seed}", *arguments]
    )
    return float(curves["ddp:none"][-1][2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contenders", nargs="*", default=["exec", "auto", "torchft:90", "torchft:180"])
    parser.add_argument("--rate", type=bits_per_second, default=10e6)
    parser.add_argument("--task", choices=["characters", "topics"], default="characters")
    parser.add_argument("--steps", type=int, default=300, help="dense lockstep's")
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--decay", action="store_true", help="warm up for 20 steps, and decay over the second half")
    parser.add_argument("--final-loss", action="store_true", help="give the loss after --steps, in place of a race")
    parser.add_argument("--step-ms", type=float, default=0, help="pad each step to this, as if an accelerator ran it")
    parser.add_argument("--slowdown", type=float, default=1, help="and the last worker's to this many times as long")
    parser.add_argument("--seeds", type=lambda text: list(map(int, text.split(","))), default=[0, 1, 2])
    parser.add_argument("--targets", type=lambda text: list(map(float, text.split(","))), help="by seed, if known")
    options = parser.parse_intermixed_args()
    if cluster.is_worker():
        return cluster.work(lambda: _work(options))
    if options.task == "topics":
        from benchmarks.slow_link_tasks import Topics

        Topics().model(0)  # the test hosts reach no hub, so they need it in the cache
        os.environ["HF_HUB_OFFLINE"] = "1"
    is_delayed = any("@" in name for name in options.contenders)
    hosts, runs = cluster.Cluster(WORKERS, WORKERS, 0, options.rate, delays_first_host=is_delayed), []
    for index, seed in enumerate(options.seeds):
        if options.final_loss:
            for name, curve in hosts.run("benchmarks.local_steps", [*sys.argv[1:], f"--seeds={seed}"]).items():
                print(
                    f"{hosts}; seed {seed}; lr {options.lr:g}; {name}: {curve[-1][2]:.3f} in {curve[0][1]:.0f} s",
                    flush=True,
                )
            continue
        same_task = f"--task={options.task}", f"--steps={options.steps}", f"--lr={options.lr}"
        target = options.targets[index] if options.targets else dense_loss(seed, *same_task)
        runs.append(_race(options, hosts, seed, target))
        _print(f"{hosts}; seed {seed}; to a held-out loss of {target:.4f}", runs[-1:])
    if len(runs) > 1:
        _print(f"medians of {len(runs)} seeds", runs)


if __name__ == "__main__":
    main()
