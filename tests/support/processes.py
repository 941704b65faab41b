"""Real jobs for tests."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

SCRIPTS = Path(__file__).parents[1] / "jobs/scripts"
BIN = Path(sys.executable).parent


def environment(**variables):
    return {**os.environ, "OMP_NUM_THREADS": "1", **{name: str(value) for name, value in variables.items()}}


def script(name, *arguments):
    return [sys.executable, str(SCRIPTS / name), *map(str, arguments)]


def psrt_run(command, workers=2, servers=1, local_size=1, check=True, **variables):
    counts = ["--workers", str(workers), "--servers", str(servers), "--local-size", str(local_size)]
    return run([BIN / "psrt", "run", *counts, "--", *command], check, **variables)


def run(command, check=True, cwd=None, **variables):
    done = subprocess.run(command, env=environment(**variables), cwd=cwd, capture_output=True, text=True)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def free_port():
    """Below the ports that the kernel hands out, any of which another socket might take meanwhile."""
    while True:
        with (
            contextlib.suppress(OSError),
            socket.create_server(("127.0.0.1", 10_000 + secrets.randbelow(19_000))) as probe,
        ):
            return probe.getsockname()[1]


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Role:
    def __init__(self, command, variables, log):
        self.log = log
        with log.open("w") as output:
            self.process = subprocess.Popen(command, env=environment(**variables), stdout=output, stderr=output)

    @property
    def output(self):
        return self.log.read_text()

    def wait(self, seconds=90):
        return self.process.wait(seconds)

    def children(self):
        return psutil.Process(self.process.pid).children()

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True) if self.process.poll() is None else []

    def child(self):
        (child,) = self.children()
        return child


class Cluster:
    """Roles started one by one through bpslaunch, as on separate machines."""

    def __init__(self, folder, workers=2, servers=1, **variables):
        self.folder, self.roles, self.port = folder, [], free_port()
        self.variables = {
            "DMLC_NUM_WORKER": workers,
            "DMLC_NUM_SERVER": servers,
            "DMLC_PS_ROOT_URI": "127.0.0.1",
            "DMLC_PS_ROOT_PORT": self.port,
            **({"PSRT_TOKEN": "for newcomers"} if variables.get("PSRT_MIN_WORKERS") else {}),
            **variables,
        }

    def start(self, role, command=(), host=None, **variables):
        command = [str(BIN / "bpslaunch"), *command]
        variables = {**self.variables, "DMLC_ROLE": role, **variables}
        log = self.folder / f"{role}{len(self.roles)}.log"
        self.roles.append(Role(host.command(*command) if host else command, variables, log))
        return self.roles[-1]

    def worker(self, machine, command, **variables):
        return self.start("worker", command, DMLC_WORKER_ID=machine, **variables)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for role in self.roles:
            role.process.kill()
            role.process.wait()
