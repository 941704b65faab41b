"""Runs this process as the scheduler or a server. A launcher may hand the scheduler a listening socket."""

import ctypes
import os
import socket
import sys

from psrt import config, log
from psrt.launch.entry import exit_code_of
from psrt.net import addresses
from psrt.scheduler.service import Scheduler


def _keep_freed_memory() -> None:
    """glibc would return each partition's buffer to the kernel, and fault it in again for the next."""
    trim_threshold, mmap_threshold = -1, -3
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(trim_threshold, 128 << 20)
        mallopt(mmap_threshold, 16 << 20)


def run_service(settings: config.Config, listener: socket.socket | None = None) -> None:
    log.configure(settings.log_level)
    if settings.role == "scheduler":
        Scheduler(settings, listener or addresses.scheduler_listener(settings)).run()
    else:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy would start a thread for each core
        from psrt.server.service import serve

        _keep_freed_memory()
        serve(settings)


def service_arguments(listener_descriptor: int | None = None) -> list[str]:
    """The command line of a service. It keeps the working directory, which may hold anything, off the path."""
    program = "import sys; sys.path[:] = filter(None, sys.path); from psrt.launch.service import main; sys.exit(main())"
    return [sys.executable, "-c", program, *([] if listener_descriptor is None else [str(listener_descriptor)])]


def main() -> int:
    listener = socket.socket(fileno=int(sys.argv[1])) if len(sys.argv) > 1 else None
    return exit_code_of(lambda: run_service(config.for_launcher(), listener))
