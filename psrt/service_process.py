"""The scheduler or a server, as a process that a worker or a launcher starts."""

import contextlib
import os
import signal
import socket
import sys
import time

from psrt.config import Config
from psrt.errors import SetupError
from psrt.transport.pulse import has_exited, host_identity

RELEASE = signal.SIGRTMIN  # tells a hosted service to outlive its host
_LAST_WORDS_SECONDS, _LOOK_SECONDS = 2.0, 0.02
_REPORT, _LISTENER = 3, 4  # a hosted service's descriptors
# So that it is no child of the script, which may wait for all of its own, or kill them.
_DETACH = f"""import os
if pid := os.fork():
    os.write({_REPORT}, b"%d" % pid)
    os._exit(0)
os.setsid()
os.close({_REPORT})
os.closerange({_LISTENER} + 1, os.sysconf("SC_OPEN_MAX"))
"""


def python_arguments(module: str) -> list[str]:
    """Runs the module's `main`. Keeps the working directory, which may hold anything, off its path."""
    program = f"import sys; sys.path[:] = filter(None, sys.path); from {module} import main; sys.exit(main())"
    return [sys.executable, "-c", program]


def service_arguments(listener_descriptor: int | None = None) -> list[str]:
    arguments = [] if listener_descriptor is None else [f"--listener={listener_descriptor}"]
    return [*python_arguments("psrt.launch.service"), *arguments]


def _variables(config: Config, role: str) -> dict[str, str]:
    values = {
        "DMLC_ROLE": role,
        "DMLC_NUM_WORKER": config.machines,
        "DMLC_NUM_SERVER": config.servers,
        "DMLC_PS_ROOT_URI": config.scheduler_host,
        "DMLC_PS_ROOT_PORT": config.scheduler_port,
        "DMLC_NODE_HOST": config.node_host,
        "DMLC_USE_KUBERNETES": config.bind_everywhere,
        "PSRT_TOKEN": config.token,
    }
    return {**os.environ, **{name: str(value) for name, value in values.items()}}


class ServiceProcess:
    """A service that this process hosts. It ends with the job, or soon after its host, and heeds no signal.

    A script that handles SIGTERM still needs the job, to finish its step and save its state.
    """

    def __init__(self, config: Config, role: str, listener: socket.socket | None = None) -> None:
        python, _, program, *options = service_arguments(_LISTENER if listener else None)
        self._host = os.getpid()
        options += [f"--host={self._host}", f"--patience={config.patience}"]
        with contextlib.ExitStack() as cleanup:
            ours, theirs = map(cleanup.enter_context, socket.socketpair())
            given = [theirs, *([cleanup.enter_context(listener)] if listener else [])]
            # By way of numbers that none of them has, since one may be where another is to go.
            spare = max(_LISTENER, *(each.fileno() for each in given)) + 1
            actions = [(os.POSIX_SPAWN_DUP2, each.fileno(), spare + index) for index, each in enumerate(given)]
            actions += [(os.POSIX_SPAWN_DUP2, spare + index, _REPORT + index) for index in range(len(given))]
            title = f"# psrt {role}\n"  # for ps
            arguments, variables = [python, "-c", title + _DETACH + program, *options], _variables(config, role)
            child = os.posix_spawn(
                python, arguments, variables, file_actions=actions, setsigmask=signal.valid_signals()
            )
            with contextlib.suppress(ChildProcessError):  # the script has reaped it
                os.waitpid(child, 0)
            theirs.shutdown(socket.SHUT_WR)
            if not (report := ours.recv(32)):
                raise SetupError(f"{python} could not start the {role}")
        self.pid = int(report)

    def _signal(self, number: int) -> None:
        if os.getpid() == self._host and not has_exited(host_identity(), self.pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def _wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while os.getpid() == self._host and not has_exited(host_identity(), self.pid) and time.monotonic() < deadline:
            time.sleep(_LOOK_SECONDS)

    def stop(self, finished: bool) -> None:
        """After this worker has finished, others may still need the service. It exits when they have too."""
        try:
            self._wait(float("inf") if finished else _LAST_WORDS_SECONDS)
        finally:
            self.kill()

    def release(self) -> None:
        self._signal(RELEASE)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)
        self._wait(_LAST_WORDS_SECONDS)
