"""The scheduler or a server as a child process."""

import os
import socket
import subprocess
import sys

from psrt.config import Config

_LAST_WORDS_SECONDS = 2.0


def python_arguments(module: str) -> list[str]:
    """Runs the module's `main`. Keeps the working directory, which may hold anything, off its path."""
    program = f"import sys; sys.path[:] = filter(None, sys.path); from {module} import main; sys.exit(main())"
    return [sys.executable, "-c", program]


def service_arguments(listener_descriptor: int | None = None, watches_parent: bool = False) -> list[str]:
    arguments = [] if listener_descriptor is None else [f"--listener={listener_descriptor}"]
    return [*python_arguments("psrt.launch.service"), *arguments, *(["--watch-parent"] if watches_parent else [])]


class ServiceProcess:
    """A service that a worker hosts. It ends with the job, or soon after the worker, however that ends."""

    def __init__(self, config: Config, role: str, listener: socket.socket | None = None) -> None:
        variables = {
            "DMLC_ROLE": role,
            "DMLC_NUM_WORKER": config.machines,
            "DMLC_NUM_SERVER": config.servers,
            "DMLC_PS_ROOT_URI": config.scheduler_host,
            "DMLC_PS_ROOT_PORT": config.scheduler_port,
            "DMLC_USE_KUBERNETES": config.bind_everywhere,
        }
        descriptors = [listener.fileno()] if listener else []
        self._process = subprocess.Popen(
            service_arguments(listener.fileno() if listener else None, watches_parent=True),
            env={**os.environ, **{name: str(value) for name, value in variables.items()}},
            stdin=subprocess.PIPE,
            pass_fds=descriptors,
            start_new_session=True,  # a worker that handles SIGTERM still needs the job, to save its state
        )
        if listener:
            listener.close()

    def stop(self, finished: bool) -> None:
        """After this worker has finished, others may still need the service. It exits when they have too."""
        try:
            self._process.wait(None if finished else _LAST_WORDS_SECONDS)
        except subprocess.TimeoutExpired:
            pass
        finally:
            self.kill()

    def kill(self) -> None:
        self._process.kill()
        self._process.communicate()
