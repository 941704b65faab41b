"""Local steps while workers keep dying and arriving: seconds to a held-out loss, and how long the others stand still.

The first worker stays. In turn, each of the other three is killed and started again, and the next one goes once the job
has taken `--interval` steps with all four.
"""

import argparse
import contextlib
import copy
import hashlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.local_steps import WORKERS, dense_loss, pace_and_codec
from benchmarks.network import Host, bits_per_second, shaped_hosts
from benchmarks.time_to_loss import reached
from psrt.service_process import service_arguments

_EVERY, _FIRST_COPY, _EPOCH = 20, 300, 10**6


def _work(folder: Path, options: argparse.Namespace) -> None:
    import torch

    import psrt.torch as ps
    from psrt.demo import workload
    from psrt.torch import elastic

    corpus, seed, curve = workload.Corpus(), options.seeds[0], []
    network = workload.new_model(corpus, seed)
    pace, codec = pace_and_codec(options.contender)
    optimizer: Any = ps.DistributedOptimizer(
        workload.new_optimizer(network), network.named_parameters(), codec, pace=pace
    )
    sampler = elastic.Sampler(_EPOCH, 1, shuffle=False)
    state = elastic.State(model=network, optimizer=optimizer, sampler=sampler)
    stays, mark = os.environ["DMLC_WORKER_ID"] == "0", _FIRST_COPY
    with (folder / f"{'first' if stays else os.getpid()}.steps").open("w", buffering=1) as log:
        ps.barrier()
        started = time.perf_counter()
        for [sample] in state.batches(sampler):
            workload.loss_on(network, next(corpus.batches(sample, _EPOCH // 1000 * seed))).backward()
            optimizer.step()
            optimizer.zero_grad()
            print(json.dumps([optimizer.job_steps, time.perf_counter() - started, ps.size(), sample]), file=log)
            if stays and optimizer.job_steps >= mark:
                curve.append((optimizer.job_steps, time.perf_counter() - started, copy.deepcopy(network)))
                mark += _EVERY
            if optimizer.job_steps >= options.steps:
                break
    optimizer.finish()
    digest = hashlib.sha1(torch.nn.utils.parameters_to_vector(network.parameters()).detach().numpy().data).hexdigest()
    ps.shutdown()
    losses = [(step, seconds, corpus.held_out_loss(weights)) for step, seconds, weights in curve]
    (folder / f"{os.getpid()}.json").write_text(json.dumps({"digest": digest, "curve": losses}))


def _steps_in(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def _run(hosts: list[Host], folder: Path, seed: int, options: argparse.Namespace) -> int:
    """Returns the number of deaths."""
    shared = {"DMLC_NUM_WORKER": WORKERS, "DMLC_NUM_SERVER": WORKERS, "DMLC_PS_ROOT_URI": hosts[0].address}
    shared |= {"DMLC_PS_ROOT_PORT": 9000, "PSRT_MIN_WORKERS": 2, "OMP_NUM_THREADS": 1, "BYTEPS_LOG_LEVEL": "ERROR"}
    shared["PSRT_TOKEN"] = os.urandom(16).hex()
    with contextlib.ExitStack() as cleanup:

        def start(index: int, role: str) -> "subprocess.Popen[bytes]":
            script = [sys.executable, "-m", "benchmarks.churn", *sys.argv[1:], f"--seeds={seed}", f"--folder={folder}"]
            variables = {
                name: str(value) for name, value in {**shared, "DMLC_ROLE": role, "DMLC_WORKER_ID": index}.items()
            }
            command = hosts[index].command(*(script if role == "worker" else service_arguments()))
            process = cleanup.enter_context(subprocess.Popen(command, env=os.environ | variables))
            cleanup.callback(process.kill)
            return process

        for index, role in ((0, "scheduler"), *((index, "server") for index in range(WORKERS))):
            start(index, role)
        workers, deaths, since = [start(index, "worker") for index in range(WORKERS)], 0, 0
        while workers[0].poll() is None:
            time.sleep(0.5)
            victim, steps = 1 + deaths % (WORKERS - 1), _steps_in(folder / "first.steps")
            newest = _steps_in(folder / f"{workers[1 + (deaths - 1) % (WORKERS - 1)].pid}.steps")
            # The last newcomer must be in before the end.
            if newest and steps and max(since, newest[0][0]) + options.interval <= steps[-1][0] < options.steps - 150:
                workers[victim].kill()
                workers[victim], deaths, since = start(victim, "worker"), deaths + 1, steps[-1][0]
        if any(worker.wait(120) for worker in workers):
            raise SystemExit("a worker failed")
    return deaths


def _report(folder: Path, target: float) -> str:
    results = [json.loads(path.read_text()) for path in folder.glob("*.json")]
    samples = [sample for path in folder.glob("*.steps") for *_, sample in _steps_in(path)]
    steps = _steps_in(folder / "first.steps")[10:]
    gaps = [later[1] - earlier[1] for earlier, later in itertools.pairwise(steps)]
    arrival = reached([point for result in results for point in result["curve"]], target)
    return (
        f"{f'at step {arrival[0]:.0f}, after {arrival[1]:.1f} s' if arrival else 'NOT reached'}; "
        f"{len({result['digest'] for result in results})} distinct weights on {len(results)} workers; "
        f"{len(samples) - len(set(samples))} of {len(samples)} samples repeat; "
        f"a usual step takes {statistics.median(gaps):.2f} s, and the longest {max(gaps):.2f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contender", nargs="?", default="auto", help="as for benchmarks.local_steps")
    parser.add_argument("--rate", type=bits_per_second, default=10e6)
    parser.add_argument("--steps", type=int, default=700)
    parser.add_argument("--interval", type=int, default=30)
    parser.add_argument("--seeds", type=lambda text: list(map(int, text.split(","))), default=[0, 1, 2])
    parser.add_argument("--targets", type=lambda text: list(map(float, text.split(","))), help="by seed, if known")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.folder:
        return _work(options.folder, options)
    for index, seed in enumerate(options.seeds):
        target = options.targets[index] if options.targets else dense_loss(seed)
        with shaped_hosts(WORKERS, options.rate) as hosts, tempfile.TemporaryDirectory() as folder:
            deaths = _run(hosts, Path(folder), seed, options)
            print(
                f"seed {seed}, {deaths} deaths and arrivals: {target:.4f} {_report(Path(folder), target)}", flush=True
            )


if __name__ == "__main__":
    main()
