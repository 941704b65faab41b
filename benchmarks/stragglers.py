"""Time to a held-out loss when the last of four workers is slow: `python -m benchmarks.stragglers`.

Each worker's forward and backward pass is padded by sleeping to a fixed length, as if an accelerator ran it, so that
workers can share cores. All paces use the task's optimizer as it is. Weights are evaluated after the run.
"""

import argparse
import copy
import math
import statistics
import sys
import time
from typing import Any

from benchmarks import cluster

WORKERS = 4
PACES = ["lockstep", "first 3 of 4", "async", "local steps"]
_STEPS_PER_SNAPSHOT = 4


def _seconds_per_pass(task: Any) -> float:
    losses, seconds = task.losses(task.model(0), 0, 0), []
    for _ in range(15):
        started = time.thread_time()
        next(losses).backward()
        seconds.append(time.thread_time() - started)
    return statistics.median(seconds)


def _time_to_target(task: Any, name: str, seed: int, options: argparse.Namespace) -> tuple[float, int]:
    """The seconds until rank 0's weights reach the target, and the updates that they then hold."""
    import psrt.torch as ps

    paces: list[Any] = [None, ps.FirstK(3), ps.Async(), ps.LocalSteps(_STEPS_PER_SNAPSHOT)]
    pace, model = paces[PACES.index(name)], task.model(seed)
    optimizer: Any = ps.DistributedOptimizer(task.optimizer(model), model.named_parameters(), pace=pace)
    slowest = options.step_ms / 1000 * options.slowdown
    own = slowest if ps.rank() == WORKERS - 1 else options.step_ms / 1000
    waits_for_all = name in ("lockstep", "local steps")
    steps = int(options.seconds / (slowest if waits_for_all else own))
    losses, snapshots = task.losses(model, ps.rank(), seed), []
    padding = max(0.0, own - _seconds_per_pass(task))
    ps.barrier()
    started = time.perf_counter()
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        time.sleep(padding)  # before backward, in which lockstep waits for the others
        next(losses).backward()
        optimizer.step()
        elapsed = time.perf_counter() - started
        if ps.rank() == 0 and step % _STEPS_PER_SNAPSHOT == 0:
            snapshots.append((elapsed, optimizer.rounds if pace else step, copy.deepcopy(model.state_dict())))
        if elapsed > options.seconds and not waits_for_all:
            break
    if pace:
        optimizer.finish()
    for elapsed, updates, weights in snapshots:
        model.load_state_dict(weights)
        if task.held_out_loss(model) <= options.target:
            return elapsed, updates
    return math.inf, 0


def _measure(options: argparse.Namespace) -> dict[str, list[tuple[float, int]]]:
    from benchmarks.tasks import TASKS

    task = TASKS[options.task]()
    return {name: [_time_to_target(task, name, seed, options) for seed in options.seeds] for name in PACES}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", choices=["digits", "text"], default="digits")
    parser.add_argument("--target", type=float, default=0.2, help="the held-out loss to reach")
    parser.add_argument("--step-ms", type=float, default=40, help="how long a healthy worker's step is padded to")
    parser.add_argument("--slowdown", type=float, default=3)
    parser.add_argument("--seconds", type=float, default=13, help="how long each pace may train")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    options = parser.parse_args()
    if cluster.is_worker():
        return cluster.work(lambda: _measure(options))
    hosts = cluster.Cluster(WORKERS, 0, 2, None)
    results = hosts.run("benchmarks.stragglers", sys.argv[1:])
    print(f"{hosts}; one worker {options.slowdown:g} times slower; to a held-out loss of {options.target:g}\n")
    print("| Pace | Seconds, by seed | Median | Updates, by seed | Speed-up |\n|---|---|---|---|---|")
    medians = {name: statistics.median(seconds for seconds, _ in runs) for name, runs in results.items()}
    for name, runs in results.items():
        seconds = ", ".join(f"{seconds:.1f}" if updates else "never" for seconds, updates in runs)
        updates = ", ".join(str(updates or "-") for _, updates in runs)
        print(f"| {name} | {seconds} | {medians[name]:.1f} | {updates} | {medians['lockstep'] / medians[name]:.2f} |")


if __name__ == "__main__":
    main()
