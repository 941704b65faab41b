"""Simulated: the planner on a table of real models' ready times, and against brute force on small random models."""

import argparse
import dataclasses
import itertools
import math
import statistics
import time

import numpy as np

from psrt.planner import documents
from psrt.planner.goal import SAFE_CODECS, STEPS_PER_ERROR, Goal
from psrt.planner.planner import Planner
from psrt.planner.profile import Cluster, Gradient, Hardware, Profile, load_profile
from psrt.planner.timeline import Timeline

_INTERCONNECTS = {"NVLink": Hardware.local_rate, "PCIe": 10e9}


def random_planner(seed: int) -> Planner:
    """Three to six tensors of 64 kB to 256 MB, on GPUs or CPUs, with an error budget half of the time."""
    random = np.random.default_rng(seed)
    count = int(random.integers(3, 7))
    ready = np.cumsum(random.exponential(10 ** random.uniform(-3.5, -1.5), count))
    rows = 2 ** random.uniform(4, 16, count)
    tensors = tuple(Gradient(f"t{i}", (int(rows[i]), 1024), float(ready[i])) for i in range(count))
    machines, spare = int(random.integers(2, 17)), int(random.integers(0, 3))
    cluster = Cluster(machines, int(random.choice([1, 4, 8])), machines + spare, spare, 10 ** random.uniform(9, 11.3))
    hardware = Hardware(local_rate=10 ** random.uniform(9.7, 11)) if seed % 3 else Hardware("cpu", 8, 8)
    codecs = tuple(random.choice(SAFE_CODECS, 2, replace=False).tolist()) if seed % 3 else SAFE_CODECS
    goal = Goal(codecs, 10 ** random.uniform(-3, -1) if seed % 2 else math.inf, slack=0.0)
    return Planner(Profile(tensors, cluster, hardware), goal, before_reduction=count < 6)


def brute_force_cost(planner: Planner) -> float:
    """Lists every choice for all tensors but the last, whose options one call covers."""
    timeline: Timeline = planner.timeline
    best = math.inf
    for others in itertools.product(range(len(planner.options)), repeat=len(planner.ready) - 1):
        choices = np.array([*others, 0])
        errors = timeline.error(choices) + timeline.errors[-1]
        if (allowed := errors <= planner.goal.error).any():
            best = min(best, (timeline.neighbours(choices)[-1] * (1 + STEPS_PER_ERROR * errors))[allowed].min())
    return float(best)


def _against_brute_force(models: int) -> None:
    gaps = []
    for planner in map(random_planner, range(models)):
        gaps.append(100 * (planner.cost(planner.choose()) / brute_force_cost(planner) - 1))
    print(
        f"{models} random models: optimal in {sum(gap < 1e-3 for gap in gaps)}; "
        f"{statistics.mean(gaps):.3f}% above brute force on average, and {max(gaps):.2f}% at worst"
    )


def _row(profile: Profile) -> str:
    started = time.perf_counter()
    planner = Planner(profile, Goal())
    plan = planner.plan()
    planning = time.perf_counter() - started
    step, free = planner.seconds_of(plan.codecs), planner.free_seconds()
    before = Planner(profile, Goal(), before_reduction=True)
    times = planner.uniform_seconds("none"), planner.uniform_seconds(SAFE_CODECS[-1]), step, free
    fastest = planner.fastest_seconds()
    cells = [f"{1000 * seconds:.0f}" for seconds in times]
    cells += [f"{step / free - 1:.1%}", f"{fastest / free - 1:.1%}"]
    cells += [f"{1000 * before.timeline.seconds(before.choose()):.0f}", f"{1000 * planning:.0f}"]
    return " | ".join(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", nargs="?", help="a JSON table of models, as `psrt plan --model` reads")
    parser.add_argument("--inside", choices=list(_INTERCONNECTS), default="NVLink", help="the link between GPUs")
    parser.add_argument("--random", type=int, default=200, metavar="N", help="random models to try (200)")
    options = parser.parse_args()
    if options.table:
        print(f"Simulated, for 8 machines of 8 GPUs with {options.inside}; times in ms\n")
        columns = (
            "Model",
            "Gbit/s",
            "Dense",
            "Everything",
            "Plan",
            "Free",
            "Above free",
            "Fastest",
            "Before",
            "Planning",
        )
        print(f"| {' | '.join(columns)} |\n" + "|---" * len(columns) + "|")
        hardware = Hardware(local_rate=_INTERCONNECTS[options.inside])
        for model, gigabits in itertools.product(documents.read_json(options.table, "table")["models"], (25, 100)):
            profile = load_profile(options.table, model)
            profile = dataclasses.replace(profile, hardware=hardware, cluster=Cluster(bandwidth=gigabits * 1e9))
            print(f"| {model} | {gigabits} | {_row(profile)} |", flush=True)
    if options.random:
        _against_brute_force(options.random)


if __name__ == "__main__":
    main()
