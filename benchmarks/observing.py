"""What counters and tracing add to a step of the demo's transformer: the time in their Python, and the whole step."""

import argparse
import functools
import itertools
import os
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from benchmarks import cluster
from benchmarks.network import bits_per_second

_WARM_UP = 5
_MODES = "counters", "tracing"


def _train(steps: int, spec: str) -> dict[str, dict[str, float]]:
    """Every other step is traced, so that a drift in the machine's speed reaches both kinds alike."""
    import psrt.torch as ps
    from psrt.demo import workload
    from psrt.torch._runtime import sessions

    observer, spent, mode = sessions.current().engine.observer, Counter[str](), _MODES[0]
    recorder = observer._recorder

    def timed(function: Callable[..., Any], *arguments: Any) -> Any:
        started = time.thread_time_ns()
        try:
            return function(*arguments)
        finally:
            spent[mode] += time.thread_time_ns() - started

    for name in (name for name in dir(observer) if name.startswith("on_") or name == "progress"):
        setattr(observer, name, functools.partial(timed, getattr(observer, name)))

    corpus = workload.Corpus()
    model = ps.DistributedDataParallel(workload.new_model(corpus), compression=spec)
    optimizer = workload.new_optimizer(model)
    walls, cpus = ({name: list[float]() for name in _MODES} for _ in range(2))
    for step, batch in enumerate(itertools.islice(corpus.batches(ps.rank()), _WARM_UP + 2 * steps)):
        if step == _WARM_UP:
            spent.clear()
        mode = _MODES[step % 2]
        observer._tracing = recorder if mode == "tracing" else None
        assert observer._core is not None
        observer._core.set_traces(mode == "tracing")
        wall, cpu = time.perf_counter(), time.process_time()
        workload.loss_on(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step >= _WARM_UP:
            walls[mode].append(time.perf_counter() - wall)
            cpus[mode].append(time.process_time() - cpu)
    return {
        name: {"step": statistics.median(walls[name]), "share": spent[name] / 1e9 / sum(cpus[name])} for name in _MODES
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=4, help="each with a server")
    parser.add_argument("--rate", type=bits_per_second, default=None, help="such as 1gbit; unshaped by default")
    parser.add_argument("--compression", default="rotate")
    parser.add_argument("--steps", type=int, default=100, help="of each kind")
    options = parser.parse_args()
    if cluster.is_worker():
        return cluster.work(lambda: _train(options.steps, options.compression))

    setting = cluster.Cluster(options.workers, options.workers, 0, options.rate)
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(BYTEPS_TRACE_ON="1", BYTEPS_TRACE_DIR=folder)
        results = setting.run("benchmarks.observing", sys.argv[1:])
    print(f"{setting}, {options.compression}")
    for mode, result in results.items():
        print(f"{mode:<10}{1000 * result['step']:7.1f} ms a step; {result['share']:.2%} of a worker's CPU time")
    print(f"a traced step takes {results['tracing']['step'] / results['counters']['step']:.3f} times as long")


if __name__ == "__main__":
    main()
