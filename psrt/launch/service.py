"""Runs this process as the scheduler or a server. A launcher may hand the scheduler a listening socket."""

import ctypes
import os
import signal
import socket
import sys
import threading

from psrt import config, log
from psrt.launch.entry import exit_code_of
from psrt.scheduler.service import Scheduler
from psrt.transport import addresses

_ORPHAN_SECONDS = 1.0  # for the scheduler to name the dead worker, before this process dies too


def _keep_freed_memory() -> None:
    """glibc would return each partition's buffer to the kernel, and fault it in again for the next."""
    trim_threshold, mmap_threshold = -1, -3
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(trim_threshold, 128 << 20)
        mallopt(mmap_threshold, 16 << 20)


def _schedule(scheduler: Scheduler) -> None:
    """A signal that someone meant ends the job. After any other death, a server takes over."""
    received = []

    def on_signal(number: int, _: object) -> None:
        received.append(number)
        scheduler.stop()

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, on_signal)
    try:
        scheduler.run()
    finally:
        for caught in received:
            signal.signal(caught, signal.default_int_handler if caught == signal.SIGINT else signal.SIG_DFL)
            signal.raise_signal(caught)


def run_service(settings: config.Config, listener: socket.socket | None = None) -> None:
    log.configure(settings.log_level)
    config.log_unused_variables(settings)
    if settings.role == "scheduler":
        _schedule(Scheduler(settings, listener or addresses.scheduler_listener(settings)))
    else:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy would start a thread for each core
        from psrt.server.service import serve

        _keep_freed_memory()
        serve(settings)


def _exit_after_parent() -> None:
    while os.read(0, 4096):
        pass
    threading.Event().wait(_ORPHAN_SECONDS)
    os._exit(1)


def main() -> int:
    """What `service_arguments` runs."""
    options = dict(argument.partition("=")[::2] for argument in sys.argv[1:])
    listener = socket.socket(fileno=int(options["--listener"])) if "--listener" in options else None
    if "--watch-parent" in options:
        threading.Thread(target=_exit_after_parent, daemon=True).start()
    return exit_code_of(lambda: run_service(config.for_launcher(), listener))
