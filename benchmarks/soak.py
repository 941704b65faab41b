"""Injects faults into one training run, and checks that it never hangs, replicas agree, and memory stays flat.

The workers fit a linear model with NumPy, so that a restarted one is back within a second. Each process has a
host of its own. Worker 0 is spared, and in the second half the scheduler, so that their memory can be watched.
"""

import argparse
import collections
import hashlib
import itertools
import os
import random
import re
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil

from benchmarks.network import Host, shaped_hosts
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
    """The hosts are the workers', the servers', and last that of the first scheduler."""

    def __init__(self, folder: Path, hosts: list[Host], heartbeat_timeout: float) -> None:
        self.folder, self.hosts, self._started = folder, hosts, 0
        counts = {"DMLC_NUM_WORKER": _WORKERS, "DMLC_NUM_SERVER": _SERVERS, "PSRT_MIN_WORKERS": 1}
        clocks = {"PS_HEARTBEAT_INTERVAL": heartbeat_timeout / 5, "PS_HEARTBEAT_TIMEOUT": heartbeat_timeout}
        place = {"DMLC_PS_ROOT_URI": hosts[-1].address, "DMLC_PS_ROOT_PORT": 9000, "PSRT_TOKEN": os.urandom(16).hex()}
        self._variables = {**os.environ, **{name: str(value) for name, value in {**counts, **clocks, **place}.items()}}
        self.processes = [self.start(index) for index in range(len(hosts))]

    def start(self, index: int) -> psutil.Popen:
        role = "worker" if index < _WORKERS else "server" if index < _WORKERS + _SERVERS else "scheduler"
        training = [sys.executable, "-m", "benchmarks.soak", "--work-in", str(self.folder)]
        command = self.hosts[index].command(*(training if role == "worker" else service_arguments()))
        own = {"DMLC_ROLE": role, "DMLC_WORKER_ID": str(index % _WORKERS), "OPENBLAS_NUM_THREADS": "1"}
        self._started += 1
        with (
            (self.folder / f"{role}-{self._started}").open("w") as out,
            (self.folder / f"log-{self._started}").open("w") as errors,
        ):
            return psutil.Popen(command, env=self._variables | own, stdout=out, stderr=errors)

    def steps(self) -> list[list[str]]:
        """The last few of worker 0."""
        with (self.folder / "worker-1").open("rb") as steps:
            steps.seek(max(0, steps.seek(0, os.SEEK_END) - 1024))
            return [line.split() for line in steps.read().decode().split("\n")[1:-1]] or [["0", "0"]]

    def log(self) -> str:
        return (self.folder / "log-1").read_text()

    def scheduler(self) -> int:
        """The index of whichever process that is now."""
        *_, address = self.hosts[-1].address, *re.findall(r"the server at (\S+):\d+ is the scheduler now", self.log())
        return [host.address for host in self.hosts].index(address)

    def wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _HANG_SECONDS
        while not condition():
            if time.monotonic() > deadline or self.processes[0].poll() is not None:
                logs = sorted(self.folder.glob("log-*"), key=lambda path: path.stat().st_mtime)[-8:]
                said = "".join(f"{path.name}:\n{path.read_text()[-1200:]}" for path in logs)
                raise SystemExit(f"the job hung or failed\n{said}")
            time.sleep(0.02)

    def await_steps(self, size: int | None = None) -> None:
        before = int(self.steps()[-1][0])
        self.wait_until(lambda: int((last := self.steps()[-1])[0]) >= before + 3 and size in (None, int(last[1])))


def _strike(job: _Job, index: int, fault: str) -> float:
    """The seconds until training moved again."""
    victim, host, started = job.processes[index], job.hosts[index], time.monotonic()
    if fault == "reset":
        host.reset_connections()
    elif fault == "cut off":
        host.unplug()
    else:
        victim.send_signal(signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
    if fault == "paused":
        time.sleep(0.3)
        victim.send_signal(signal.SIGCONT)
    job.await_steps()
    seconds = time.monotonic() - started
    if fault == "frozen":
        victim.send_signal(signal.SIGCONT)
    host.plug_in()
    return seconds


def _replace(job: _Job, index: int) -> float:
    """The longest step while a newcomer takes the victim's place. The victim has had its chance to do harm."""
    joined, victim = job.log().count("has joined"), job.processes[index]
    if victim.poll() is None:
        job.await_steps()
        victim.kill()
    victim.wait()
    job.processes[index], steps = job.start(index), [time.monotonic()]
    while index < _WORKERS + _SERVERS and job.log().count("has joined") == joined:
        job.await_steps()
        steps.append(time.monotonic())
        if steps[-1] - steps[0] > _HANG_SECONDS:
            job.wait_until(lambda: False)
    job.await_steps(_WORKERS)
    return max(later - earlier for earlier, later in itertools.pairwise([*steps, time.monotonic()]))


def _soak(job: _Job, faults: int, seed: int) -> None:
    job.await_steps(_WORKERS)
    chance, stalls, memory = (
        random.Random(seed),
        collections.defaultdict[str, list[float]](list),
        list[dict[str, float]](),
    )
    while (count := sum(map(len, stalls.values()))) < faults:
        scheduler, spares_scheduler = job.scheduler(), count >= faults / 2
        role = chance.choice(["worker", "server", "scheduler"][: 3 - spares_scheduler])
        servers = [index for index in range(_WORKERS, _WORKERS + _SERVERS) if index != scheduler]
        index = chance.choice({"worker": [1, 2], "server": servers, "scheduler": [scheduler]}[role])
        fault = chance.choice(["killed", "frozen", "cut off", "reset", "paused"])
        stalls[f"{role} {fault}"].append(_strike(job, index, fault))
        if fault not in ("reset", "paused"):
            stalls["arrival"].append(_replace(job, index))
        if spares_scheduler:
            watched = {"worker": job.processes[0], "scheduler": job.processes[scheduler]}
            memory.append({role: process.memory_info().rss / 2**20 for role, process in watched.items()})
    (job.folder / "stop").touch()
    _report(job, [process.wait(_HANG_SECONDS) for process in job.processes], stalls, memory)


def _report(job: _Job, codes: list[int], stalls: dict[str, list[float]], memory: list[dict[str, float]]) -> None:
    digests = collections.defaultdict(set)
    for path in job.folder.glob("worker-*"):
        for step, _, digest, _ in (line.split() for line in path.read_text().split("\n")[:-1]):
            digests[step].add(digest)
    differing, last = sum(len(found) > 1 for found in digests.values()), job.steps()[-1]
    print(f"{sum(map(len, stalls.values()))} faults in {last[0]} steps; loss {float(last[3]):.5f}")
    print(f"steps on which replicas differed: {differing}; exit codes {codes}")
    for fault, times in sorted(stalls.items()):
        print(f"  {fault:<18}{len(times):4} times; training stood still for at most {max(times):.1f} s")
    grew = False
    for role in memory[0] if memory else ():
        parts = np.array_split([reading[role] for reading in memory], min(5, len(memory)))
        medians = [float(np.median(part)) for part in parts]
        print(f"  {role:<10} MiB in each fifth of the second half: {', '.join(f'{mib:.1f}' for mib in medians)}")
        grew |= medians[-1] > 1.1 * medians[len(medians) // 3]
    if differing or grew or any(codes):
        raise SystemExit("the soak failed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--heartbeat-timeout", type=float, default=1.0, help="shorter than psrt's 5 s, to save time")
    parser.add_argument("--work-in", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work_in:
        return _train(options.work_in)
    with tempfile.TemporaryDirectory() as folder, shaped_hosts(_WORKERS + _SERVERS + 1, None) as hosts:
        try:
            _soak(_Job(Path(folder), hosts, options.heartbeat_timeout), max(2, options.faults), options.seed)
        finally:
            for child in psutil.Process().children():
                child.kill()


if __name__ == "__main__":
    main()
