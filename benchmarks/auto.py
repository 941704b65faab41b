"""Trains the demo's transformer with compression="auto" and with fixed codecs, and checks the planner's predictions."""

import argparse
import itertools
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import cluster
from benchmarks.network import bits_per_second
from psrt.planner.goal import SAFE_CODECS, Goal
from psrt.planner.plan import load_plan
from psrt.planner.planner import Planner
from psrt.planner.profile import load_profile

_STEPS_TO_PLAN = 8
_SETTLING_STEPS = 2


def _train(options: argparse.Namespace) -> dict[str, list[float]]:
    """The contenders take turns, so that a drift in the machine's speed reaches all alike."""
    import torch

    import psrt.torch as ps
    from psrt.demo import workload

    corpus = workload.Corpus()
    batches = corpus.batches(ps.rank())
    models = [ps.DistributedDataParallel(workload.new_model(corpus), compression=spec) for spec in ("auto", "none")]
    optimizers = {model: workload.new_optimizer(model) for model in models}

    def run(model: Any, count: int) -> list[float]:
        moments = [time.perf_counter()]
        for _ in range(count):
            inputs, targets = map(torch.cat, zip(*itertools.islice(batches, options.batches), strict=True))
            workload.loss_on(model, (inputs, targets)).backward()
            optimizers[model].step()
            optimizers[model].zero_grad()
            moments.append(time.perf_counter())
        return [end - start for start, end in itertools.pairwise(moments[_SETTLING_STEPS:])]

    automatic, plain = models
    run(automatic, _STEPS_TO_PLAN)
    if ps.rank() == 0:
        automatic.save_plan(options.keep / "plan.json")
        automatic.save_profile(options.keep / "profile.json")
    times: dict[str, list[float]] = {spec: [] for spec in ["auto", *options.fixed]}
    for _, spec in itertools.product(range(options.rounds), times):
        if spec != "auto":
            plain.set_compression(spec)
        times[spec] += run(automatic if spec == "auto" else plain, _SETTLING_STEPS + options.steps)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fixed", nargs="*", default=["none", *SAFE_CODECS], help="fp16, none, or what auto may use")
    parser.add_argument("--workers", type=int, default=4, help="each with a server")
    parser.add_argument("--rate", type=bits_per_second, default=100e6, help="such as 1gbit, or unshaped")
    parser.add_argument("--steps", type=int, default=4, help="timed in each turn")
    parser.add_argument("--batches", type=int, default=1, help="joined for a step, to give it more compute")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the plan and the profile there")
    options = parser.parse_intermixed_args()
    if cluster.is_worker():
        return cluster.work(lambda: _train(options))

    setting = cluster.Cluster(options.workers, options.workers, 0, options.rate)
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        times = setting.run("benchmarks.auto", [*sys.argv[1:], f"--keep={folder}"])
        plan, planner = (
            load_plan(str(folder / "plan.json")),
            Planner(load_profile(str(folder / "profile.json")), Goal()),
        )
    measured = {spec: statistics.median(seconds) for spec, seconds in times.items()}
    print(f"{setting}\nauto measured {planner.profile.cluster}, and chose {plan}")
    print(f"{'':<16}{'measured':>11}{'predicted':>12}{'off by':>8}")
    for spec, seconds in measured.items():
        predicted = planner.seconds_of(plan.codecs) if spec == "auto" else planner.uniform_seconds(spec)
        print(f"{spec:<16}{1000 * seconds:8.0f} ms{1000 * predicted:9.0f} ms{predicted / seconds - 1:+8.0%}")
    best = min(options.fixed, key=measured.__getitem__)
    print(f"auto's step is {measured['auto'] / measured[best]:.2f} times that of the best fixed codec, {best}")


if __name__ == "__main__":
    main()
