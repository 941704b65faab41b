"""Injects faults into one training run, and checks that it never hangs, replicas agree, and memory stays flat.

The workers fit a linear model with NumPy, so that a restarted one is back within a second.
"""

import argparse
import collections
import hashlib
import os
import random
import signal
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil

from psrt import config, log
from psrt.compression.arrays import bytes_of
from psrt.errors import PeerLostError
from psrt.protocol.messages import TensorSpec
from psrt.service_process import service_arguments
from psrt.worker import engine
from psrt.worker.operation import Operation

_WORKERS = _SERVERS = 3
_LENGTH = 1 << 17
_HANG_SECONDS = 30.0


def _exchange(worker: engine.Engine, *operations: Operation) -> None:
    worker.submit(operations)
    worker.wait(operations)


def _train(folder: Path) -> None:
    log.configure(config.for_worker().log_level)
    worker, noise = engine.start(config.for_worker()), np.random.default_rng(os.getpid())
    target = np.random.default_rng(0).standard_normal(_LENGTH, np.float32)
    state, stop = np.zeros(_LENGTH + 1, np.float32), np.zeros(1, np.float32)  # the weights, then the step
    while not stop[0]:
        if worker.sync():
            copy, tensor = state.copy(), TensorSpec("state", "bytes", (state.nbytes,), "copy")
            try:
                _exchange(worker, Operation(tensor, None if worker.rank else bytes_of(state), bytes_of(copy)))
            except PeerLostError:
                if worker.failed:
                    raise
                continue
            state = copy
        gradient = state[:-1] - target + np.roll(target, int(noise.integers(_LENGTH))) / 10
        stop[0], halves = (folder / "stop").exists(), np.split(gradient, 2)
        operations = [
            Operation(TensorSpec(codec, "float32", half.shape, "mean", codec), bytes_of(half), bytes_of(half))
            for codec, half in zip(("none", "onebit"), halves, strict=True)
        ]
        _exchange(
            worker, *operations, Operation(TensorSpec("stop", "float32", (1,), "max"), bytes_of(stop), bytes_of(stop))
        )
        state[:-1] -= gradient / 50
        state[-1] += 1
        print(
            int(state[-1]),
            worker.size,
            hashlib.sha1(state.data).hexdigest(),
            np.mean((state[:-1] - target) ** 2),
            flush=True,
        )
        time.sleep(0.01)
    worker.close()


class _Job:
    """Worker 0 and the first server are spared, so that their memory can be watched through every fault."""

    def __init__(self, folder: Path, heartbeat_timeout: float) -> None:
        self.folder, self._started = folder, 0
        listener = socket.create_server(("127.0.0.1", 0))
        counts = {"DMLC_NUM_WORKER": _WORKERS, "DMLC_NUM_SERVER": _SERVERS, "PSRT_MIN_WORKERS": 1}
        clocks = {"PS_HEARTBEAT_INTERVAL": heartbeat_timeout / 5, "PS_HEARTBEAT_TIMEOUT": heartbeat_timeout}
        place = {"DMLC_PS_ROOT_URI": "127.0.0.1", "DMLC_PS_ROOT_PORT": listener.getsockname()[1]}
        self._variables = {**os.environ, **{name: str(value) for name, value in {**counts, **clocks, **place}.items()}}
        with listener:
            self.scheduler = self._start(
                service_arguments(listener.fileno()), "scheduler", descriptor=listener.fileno()
            )
        self.workers = [self.worker(machine) for machine in range(_WORKERS)]
        self.servers = [self.server() for _ in range(_SERVERS)]

    def _start(self, command: list[str], role: str, machine: int = 0, descriptor: int | None = None) -> psutil.Popen:
        self._started += 1
        variables = {**self._variables, "DMLC_ROLE": role, "DMLC_WORKER_ID": str(machine), "OPENBLAS_NUM_THREADS": "1"}
        with (
            (self.folder / f"{role}-{self._started}").open("w") as out,
            (self.folder / f"log-{self._started}").open("w") as errors,
        ):
            return psutil.Popen(
                command, env=variables, stdout=out, stderr=errors, pass_fds=[descriptor] if descriptor else []
            )

    def worker(self, machine: int) -> psutil.Popen:
        return self._start([sys.executable, "-m", "benchmarks.soak", "--work-in", str(self.folder)], "worker", machine)

    def server(self) -> psutil.Popen:
        return self._start(service_arguments(), "server")

    def steps(self) -> list[list[str]]:
        return [line.split() for line in (self.folder / "worker-2").read_text().split("\n")[:-1]]

    def servers_joined(self) -> int:
        return (self.folder / "log-1").read_text().count("has joined; chunks move")

    def wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _HANG_SECONDS
        while not condition():
            if time.monotonic() > deadline or self.workers[0].poll() is not None:
                raise SystemExit(
                    f"the job hung or failed; the scheduler said:\n{(self.folder / 'log-1').read_text()[-2000:]}"
                )
            time.sleep(0.05)

    def await_steps(self, size: int | None = None) -> None:
        before = len(self.steps())
        self.wait_until(lambda: len(steps := self.steps()) >= before + 3 and size in (None, int(steps[-1][1])))


def _strike(job: _Job, chance: random.Random) -> tuple[str, float]:
    """One fault, and the seconds until training moved again. Then a newcomer takes the victim's place."""
    role, index = chance.choice(["server", "worker"]), chance.choice([1, 2])
    fault = chance.choice(["killed", "killed", "frozen", "paused"])
    processes = job.servers if role == "server" else job.workers
    victim, started = processes[index], time.monotonic()
    victim.send_signal(signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
    if fault == "paused":
        time.sleep(0.3)
        victim.send_signal(signal.SIGCONT)
    job.await_steps()
    seconds = time.monotonic() - started
    if fault != "paused":
        if fault == "frozen":
            victim.send_signal(signal.SIGCONT)
        joined, processes[index] = job.servers_joined(), job.server() if role == "server" else job.worker(index)
        job.wait_until(lambda: role == "worker" or job.servers_joined() > joined)
        job.await_steps(_WORKERS)
        victim.wait(_HANG_SECONDS)
    return f"{role} {fault}", seconds


def _soak(job: _Job, faults: int, seed: int) -> None:
    job.await_steps(_WORKERS)
    chance, stalls, memory = random.Random(seed), collections.defaultdict(list), []
    watched = {"scheduler": job.scheduler, "server": job.servers[0], "worker": job.workers[0]}
    for _ in range(faults):
        fault, seconds = _strike(job, chance)
        stalls[fault].append(seconds)
        memory.append({role: process.memory_info().rss / 2**20 for role, process in watched.items()})
    (job.folder / "stop").touch()
    codes = [process.wait(_HANG_SECONDS) for process in (job.scheduler, *job.workers, *job.servers)]
    digests = collections.defaultdict(set)
    for path in job.folder.glob("worker-*"):
        for step, _, digest, _ in (line.split() for line in path.read_text().split("\n")[:-1]):
            digests[step].add(digest)
    differing, steps = sum(len(found) > 1 for found in digests.values()), job.steps()
    print(f"{faults} faults in {len(steps)} steps; loss {float(steps[0][3]):.3f} -> {float(steps[-1][3]):.5f}")
    print(f"steps on which replicas differed: {differing}; exit codes {codes}")
    for fault, times in sorted(stalls.items()):
        print(f"  {fault:<15}{len(times):3} times; training stood still for at most {max(times):.1f} s")
    quarter, grew = max(1, faults // 4), False
    for role in watched:
        early, late = (
            statistics.median(m[role] for m in part) for part in (memory[quarter : 2 * quarter], memory[-quarter:])
        )
        print(f"  {role:<10} {early:.1f} MiB in the second quarter, {late:.1f} MiB in the last")
        grew |= late > 1.1 * early
    if differing or grew or any(codes):
        raise SystemExit("the soak failed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--heartbeat-timeout", type=float, default=2.0, help="shorter than psrt's 5 s, to save time")
    parser.add_argument("--work-in", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work_in:
        return _train(options.work_in)
    with tempfile.TemporaryDirectory() as folder:
        try:
            _soak(_Job(Path(folder), options.heartbeat_timeout), max(2, options.faults), options.seed)
        finally:
            for child in psutil.Process().children():
                child.kill()


if __name__ == "__main__":
    main()
