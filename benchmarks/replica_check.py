"""What comparing digests adds to a step of the demo's transformer: of the weights, and of the gradients at a step."""

import argparse
import itertools
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

from benchmarks import cluster
from benchmarks.network import bits_per_second
from psrt.config import Config

_WARM_UP = 5


def _train(steps: int, spec: str) -> dict[str, dict[str, float]]:
    """The weights are compared at every step here. The calls' own time is too small a part of a step to subtract."""
    import psrt.torch as ps
    from psrt.demo import workload

    def timed(function: Callable[..., Any], seconds: list[float]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> None:
            started = time.perf_counter()
            function(*args, **kwargs)
            seconds[-1] += time.perf_counter() - started

        return call

    corpus = workload.Corpus()
    model = workload.new_model(corpus)
    optimizer: Any = ps.DistributedOptimizer(workload.new_optimizer(model), model.named_parameters(), spec)
    ps.broadcast_parameters(model.state_dict(), 0)
    spent: dict[str, list[float]] = {"step": [], "weights": [], "gradients": []}
    check, look = optimizer._synchronizer.lockstep._replica_check, optimizer._last_look
    check.begin, check.end = timed(check.begin, spent["weights"]), timed(check.end, spent["weights"])
    look.take = timed(look.take, spent["gradients"])

    def step(batch: Any) -> None:
        workload.loss_on(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    for batch in itertools.islice(corpus.batches(ps.rank()), _WARM_UP + steps):
        for seconds in spent.values():
            seconds.append(0.0)
        timed(step, spent["step"])(batch)
    return {"seconds": {name: statistics.mean(seconds[_WARM_UP:]) for name, seconds in spent.items()}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2, help="each with a server")
    parser.add_argument("--rate", type=bits_per_second, default=None, help="such as 1gbit; unshaped by default")
    parser.add_argument("--compression", default="rotate")
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    if cluster.is_worker():
        return cluster.work(lambda: _train(options.steps, options.compression))

    os.environ["PSRT_REPLICA_CHECK_STEPS"] = "1"
    setting = cluster.Cluster(options.workers, options.workers, 0, options.rate)
    step, weights, gradients = setting.run("benchmarks.replica_check", sys.argv[1:])["seconds"].values()
    every = Config.replica_check_steps
    print(f"{setting}, {options.compression}; mean of {options.steps} steps of {1000 * step:.1f} ms")
    print(f"weights    {1000 * weights:5.2f} ms a check: {weights / every / step:.3%} of a step, at one in {every}")
    print(f"gradients  {1000 * gradients:5.2f} ms at each step of an optimizer wrapper: {gradients / step:.1%}")


if __name__ == "__main__":
    main()
