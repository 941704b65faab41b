"""Time and memory against the gradients' size and the run's length, and a job of many workers, all on loopback."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import psutil

from psrt import config
from psrt.compression.arrays import bytes_of
from psrt.protocol.messages import TensorSpec
from psrt.worker import engine
from psrt.worker.operation import Operation

_POOL_AND_GRANTS_MIB = 64 + 4


def _peak_mib(process: psutil.Process) -> float:
    with open(f"/proc/{process.pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


def _work(mib: float, steps: int, spec: str, late_seconds: float, noisy: bool) -> None:
    """Rank 0 prints a line of JSON after each tenth of the steps."""
    worker = engine.start(config.for_worker())
    values, seconds = np.empty(int(mib * 2**18), np.float32), []
    services = [
        p for p in psutil.Process(os.getppid()).children() if worker.rank == 0 and p.environ()["DMLC_ROLE"] != "worker"
    ]
    watched = {"worker": psutil.Process(), **{process.environ()["DMLC_ROLE"]: process for process in services}}
    worker.barrier()
    idle = {f"idle {role}": process.memory_info().rss / 2**20 for role, process in watched.items()}
    # Constants have a known mean under any codec, but only noise gives a codec its usual work.
    gradient = np.random.default_rng(worker.rank).standard_normal(len(values), np.float32) if noisy else worker.rank
    for step in range(1, steps + 1):
        values[:] = gradient
        worker.barrier()
        if worker.rank == 1:
            time.sleep(late_seconds)
        operations = [
            Operation(TensorSpec("x", "float32", values.shape, "mean", spec), bytes_of(values), bytes_of(values))
        ]
        started = time.perf_counter()
        worker.submit(operations)
        worker.wait(operations)
        seconds.append(time.perf_counter() - started)
        if not noisy and abs(values[-1] - (worker.size - 1) / 2) > 1e-3:
            raise SystemExit("the mean is wrong")
        if worker.rank == 0 and step % max(1, steps // 10) == 0:
            memory = {
                role: (process.memory_info().rss / 2**20, _peak_mib(process)) for role, process in watched.items()
            }
            totals = {"sent": worker.stats.bytes_sent, "server seconds": sum(watched["server"].cpu_times()[:2])}
            print(json.dumps({"step": step, "seconds": statistics.median(seconds), **memory, **idle, **totals}))
            seconds = seconds[-5:]
    worker.close()


def _job(
    workers: int,
    servers: int,
    mib: float,
    steps: int,
    spec: str = "none",
    late_seconds: float = 0,
    noisy: bool = False,
    **settings: str,
) -> list[dict[str, Any]]:
    command = [sys.executable, "-m", "psrt", "run", f"--workers={workers}", f"--servers={servers}", "--"]
    command += [sys.executable, "-m", "benchmarks.scale", "--work", json.dumps([mib, steps, spec, late_seconds, noisy])]
    variables = {**os.environ, "BYTEPS_ENABLE_IPC": "0", "OPENBLAS_NUM_THREADS": "1", **settings}
    output = subprocess.run(command, env=variables, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [json.loads(line.partition("] ")[2]) for line in output.splitlines()]


def _sizes() -> Iterator[str]:
    yield "one tensor, 2 workers, 2 servers: MiB, seconds, seconds per GiB, peak MiB of a worker and of a server"
    for mib in (64, 256, 1024, 2560):
        last = _job(2, 2, mib, 3)[-1]
        seconds, peaks = last["seconds"], (last["worker"][1], last["server"][1])
        yield f"{mib:6}{seconds:8.2f}{seconds * 1024 / mib:8.2f}{peaks[0]:8.0f}{peaks[1]:8.0f}"


def _memory() -> Iterator[str]:
    yield "256 MiB, 2 servers, a late worker: workers, window MiB, a server's peak MiB above idle, and the bound"
    for workers, window in ((2, 16), (8, 16), (2, 128), (8, 128)):
        last = _job(
            workers, 2, 256, 2, "none", 1, BYTEPS_PARTITION_BYTES="1048576", BYTEPS_SCHEDULING_CREDIT=str(window)
        )[-1]
        bound = 1.25 * (workers + 1) * (window / 2 + 1) + _POOL_AND_GRANTS_MIB
        yield f"{workers:6}{window:8}{last['server'][1] - last['idle server']:8.0f}{bound:8.0f}"


def _cores() -> Iterator[str]:
    yield "64 MiB, 4 workers, 1 server: its cores for 25 Gbit/s of pushes, and the GB/s of gradient that those carry"
    for spec in ("none", "fp16", "quant", "thc", "rotate", "rotate:bits=1", "onebit", "topk"):
        _, first, *_, last = _job(4, 1, 64, 40, spec, noisy=spec != "none")
        pushed, seconds = 4 * (last["sent"] - first["sent"]), last["server seconds"] - first["server seconds"]
        share = 25e9 / 8 / pushed
        yield f"{spec:<16}{seconds * share:6.1f}{4 * 2**26 * (last['step'] - first['step']) * share / 1e9:8.0f}"


def _steps() -> Iterator[str]:
    yield "256 KiB with onebit, 2 workers, 1 server: step, and MiB of a worker, the server and the scheduler"
    for line in _job(2, 1, 0.25, 10_000, "onebit")[::3]:
        yield f"{line['step']:6}" + "".join(f"{line[role][0]:8.1f}" for role in ("worker", "server", "scheduler"))


def _workers() -> Iterator[str]:
    started, last = time.perf_counter(), _job(64, 8, 1, 10)[-1]
    total = time.perf_counter() - started
    yield f"64 workers and 8 servers, 10 rounds of 1 MiB: {last['seconds']:.2f} s a round, {total:.0f} s in all"


def main() -> None:
    parts = {"sizes": _sizes, "memory": _memory, "cores": _cores, "steps": _steps, "workers": _workers}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, action="append")
    parser.add_argument("--work", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work:
        return _work(*options.work)
    for part in options.only or parts:
        for line in parts[part]():
            print(line, flush=True)


if __name__ == "__main__":
    main()
