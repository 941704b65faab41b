"""Seconds to the held-out loss that DDP has at its last step, for psrt and for DDP's own compression hooks.

A contender is `ddp`, `ddp-fp16`, `ddp-powersgd:RANK`, or a psrt spec string. Clocks stop while the loss is taken.
Unless they are named, `ddp` and `ddp-fp16`, which take minutes, run only `--timed-steps` on the slow link, and their
times are that step times the steps of DDP on unshaped links. So is that of `free`: the same workers with no exchange.
"""

import argparse
import itertools
import math
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks import cluster
from benchmarks.network import bits_per_second

_EVERY = 20
_AS_DENSE = ("ddp", "ddp-fp16", "free")
_FREE_STEPS = 100

Curve = list[tuple[int, float, float]]  # step, seconds, held-out loss


def _wrapped(network: Any, contender: str) -> Any:
    import torch
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

    import psrt.torch as ps

    if contender == "free":
        return network
    if not contender.startswith("ddp"):
        return ps.DistributedDataParallel(network, compression=contender)
    # The PowerSGD hook crashes on Gloo with several buckets.
    model = torch.nn.parallel.DistributedDataParallel(network, bucket_cap_mb=100 if "powersgd" in contender else None)
    if contender == "ddp-fp16":
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif contender != "ddp":
        state = powerSGD_hook.PowerSGDState(None, int(contender.partition(":")[2]), start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return model


def _train(contender: str, steps: int, target: float, seed: int, first_check: int) -> Curve:
    """Stops early at `target`. Each rank takes the loss on a share of the held-out text."""
    import torch
    import torch.distributed as dist

    from psrt.demo import workload

    corpus = workload.Corpus()
    network = workload.new_model(corpus, seed)
    model = _wrapped(network, contender)
    optimizer, curve, seconds = workload.new_optimizer(model), [], 0.0
    dist.barrier()
    started = time.perf_counter()
    for step, batch in enumerate(itertools.islice(corpus.batches(dist.get_rank(), seed), steps), 1):
        workload.loss_on(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == steps or step % (_EVERY if step >= first_check else 5 * _EVERY) == 0:
            dist.barrier()
            seconds += time.perf_counter() - started
            loss = torch.tensor(corpus.held_out_loss(network, slice(dist.get_rank(), None, dist.get_world_size())))
            dist.all_reduce(loss)
            curve.append((step, seconds, float(loss) / dist.get_world_size()))
            if curve[-1][2] <= target:
                break
            started = time.perf_counter()
    return curve


def reached(curve: Curve, target: float) -> tuple[float, float] | None:
    """The step and the seconds, between the two readings around it."""
    for before, after in itertools.pairwise(curve):
        if after[2] <= target < before[2]:
            share = (before[2] - target) / (before[2] - after[2])
            return before[0] + share * (after[0] - before[0]), before[1] + share * (after[1] - before[1])
    return None


def _plot(curves: dict[str, Curve], target: float, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="seconds of training", ylabel="held-out loss")
    for name, curve in curves.items():
        axes.plot(
            [seconds for _, seconds, _ in curve],
            [loss for *_, loss in curve],
            "--" if name in _AS_DENSE else "-",
            label=name,
        )
    axes.axhline(target, color="grey", linewidth=0.7)
    axes.set_title(title, fontsize=10)
    axes.legend()
    figure.savefig(path, dpi=100)


def _work(options: argparse.Namespace, seed: int) -> Any:
    if options.target is None:
        return _train("ddp", options.steps, 0, seed, options.steps)
    lengths = {
        **dict.fromkeys(_AS_DENSE, options.timed_steps),
        "free": _FREE_STEPS,
        **dict.fromkeys(options.contenders, 2 * options.steps),
    }
    return {name: _train(name, n, options.target, seed, options.steps - 2 * _EVERY) for name, n in lengths.items()}


def _run(options: argparse.Namespace, setting: cluster.Cluster, seed: int) -> dict[str, tuple[float, float]]:
    """Each contender's steps and seconds, which are infinite if it never got there."""
    arguments = [*sys.argv[1:], f"--seeds={seed}"]
    dense = cluster.Cluster(4, 1, 0, None).run("benchmarks.time_to_loss", arguments)
    target = dense[-1][2]
    curves = setting.run("benchmarks.time_to_loss", [*arguments, f"--target={target}"])
    for name in (name for name in _AS_DENSE if name not in options.contenders):
        step_seconds = curves[name][-1][1] / curves[name][-1][0]
        curves[name] = [(step, step * step_seconds, loss) for step, _, loss in dense]
    if options.plot and seed == options.seeds[0]:
        _plot(curves, target, str(setting), options.plot)
    outcomes = {name: reached(curve, target) or (math.inf, math.inf) for name, curve in curves.items()}
    _print(f"{setting}; seed {seed}; to a held-out loss of {target:.3f}", [outcomes])
    return outcomes


def _print(title: str, runs: list[dict[str, tuple[float, float]]]) -> None:
    """Ratios are taken within a run, and then each column's median."""
    print(title)
    print(f"{'steps':>31}{'step':>10}{'time':>10}{'of free':>9}{'sooner than DDP':>17}{'than PowerSGD':>15}")
    for name in runs[0]:
        rows = []
        for run in runs:
            steps, seconds = run[name]
            hook = min((time for other, (_, time) in run.items() if "ddp-powersgd" in other), default=math.nan)
            rows.append(
                (steps, seconds / steps, seconds, seconds / run["free"][1], run["ddp"][1] / seconds, hook / seconds)
            )
        steps, step, seconds, *ratios = map(statistics.median, zip(*rows, strict=True))
        print(
            f"{name:<24}{steps:7.0f}{1000 * step:7.0f} ms{seconds:8.1f} s"
            + "{:8.2f}x{:16.2f}x{:14.2f}x".format(*ratios)
        )
    sys.stdout.flush()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "contenders",
        nargs="*",
        default=["ddp-powersgd:4", "ddp-powersgd:8", "ddp-powersgd:16", "rotate", "rotate:bits=1"],
    )
    parser.add_argument("--rate", type=bits_per_second, default=100e6)
    parser.add_argument("--steps", type=int, default=300, help="DDP's; the others may take twice as many")
    parser.add_argument("--timed-steps", type=int, default=10)
    parser.add_argument("--seeds", "--seed", type=lambda text: list(map(int, text.split(","))), default=[0, 1, 2])
    parser.add_argument("--plot", type=Path, help="of the first seed")
    parser.add_argument("--target", type=float, help=argparse.SUPPRESS)
    options = parser.parse_intermixed_args()
    if cluster.is_worker():
        return cluster.work(lambda: _work(options, options.seeds[0]))
    runs = [_run(options, cluster.Cluster(4, 4, 0, options.rate), seed) for seed in options.seeds]
    if len(runs) > 1:
        _print(f"medians of {len(runs)} seeds", runs)


if __name__ == "__main__":
    main()
