"""The far end of `psrt launch`: runs bpslaunch for as long as the launcher is there.

Standard input brings a request as one line of JSON, and then single bytes: the number of a signal to pass on, or 0 as
a heartbeat. So nothing of the user's passes through a shell, and no variable appears on a command line.
"""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

import psrt
from psrt.errors import SetupError
from psrt.launch.entry import exit_code_of
from psrt.launch.supervisor import TERMINATE_SECONDS, die_with_parent
from psrt.service_process import python_arguments

_VERSION = 1


def request(arguments: Sequence[str], variables: Mapping[str, str], silence_seconds: float) -> bytes:
    fields = {"version": _VERSION, "psrt": psrt.__version__, "directory": os.getcwd(), "silence": silence_seconds}
    return json.dumps({**fields, "arguments": list(arguments), "variables": dict(variables)}).encode() + b"\n"


def _read_request() -> dict[str, Any]:
    try:
        with open(0, "rb", buffering=0, closefd=False) as lifeline:  # a buffer would swallow the first signals
            asked: dict[str, Any] = json.loads(lifeline.readline())
    except ValueError:
        raise SetupError("no request arrived from psrt launch; does ssh pass standard input on?") from None
    if asked["version"] != _VERSION:
        raise SetupError(f"this host has psrt {psrt.__version__}, but the launcher has {asked['psrt']}")
    return asked


def _start(asked: dict[str, Any]) -> "subprocess.Popen[bytes]":
    # ssh activates no virtual environment, and `python` should mean the one that has psrt.
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
    with contextlib.suppress(OSError):
        os.chdir(asked["directory"])
    return subprocess.Popen(
        [*python_arguments("psrt.launch.bpslaunch"), "--", *asked["arguments"]],
        env={**os.environ, "PATH": path, "PWD": os.getcwd(), "PYTHONUNBUFFERED": "1", **asked["variables"]},
        stdin=subprocess.DEVNULL,
        preexec_fn=die_with_parent,
    )


def _relay_signals(child: "subprocess.Popen[bytes]", exits: int, silence_seconds: float) -> bool:
    """Returns when the child has exited, or the launcher has gone; True if it wants the child killed at once."""
    deadline = time.monotonic() + silence_seconds
    while child.poll() is None:
        ready = select.select([0, exits], [], [], max(0.0, deadline - time.monotonic()))[0]
        if exits in ready:
            os.read(exits, 4096)
            continue
        if not ready:
            with contextlib.suppress(OSError):
                os.set_blocking(2, False)  # nobody may be reading any more
                os.write(2, f"psrt: no word from psrt launch for {silence_seconds:g} s, so ending\n".encode())
            return False
        numbers = os.read(0, 4096)
        if not numbers or signal.SIGKILL in numbers:
            return bool(numbers)
        deadline = time.monotonic() + silence_seconds
        for number in filter(None, numbers):
            child.send_signal(number)
    return False


def _serve() -> int:
    asked = _read_request()
    exits, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(writer)
    child = _start(asked)
    grace = 0.1 if _relay_signals(child, exits, asked["silence"]) else TERMINATE_SECONDS
    # To bpslaunch, SIGINT after SIGTERM means: kill the workers and all that they started.
    for number, seconds in ((signal.SIGTERM, grace), (signal.SIGINT, 2.0), (signal.SIGKILL, None)):
        child.send_signal(number)
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(seconds)
    return child.returncode if child.returncode >= 0 else 128 - child.returncode


def main() -> int:
    return exit_code_of(_serve)
