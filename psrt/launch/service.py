"""Runs this process as the scheduler or a server. A launcher may hand it a listening socket."""

import ctypes
import dataclasses
import os
import signal
import socket
import sys
import threading
import time

from psrt import config, log
from psrt.errors import PeerLostError, PeerTimeoutError
from psrt.launch.entry import exit_code_of
from psrt.scheduler.service import Scheduler
from psrt.service_process import RELEASE
from psrt.transport import addresses
from psrt.transport.pulse import has_exited, host_identity

_LOOK_SECONDS = 0.2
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
        serve(settings, listener)


def _exit_after(host: int) -> None:
    while not has_exited(host_identity(), host):
        time.sleep(_LOOK_SECONDS)
    time.sleep(_ORPHAN_SECONDS)
    if RELEASE not in signal.sigpending():
        os._exit(1)


def _run_hosted(options: dict[str, str], listener: socket.socket | None) -> int:
    threading.Thread(target=_exit_after, args=[int(options["--host"])], daemon=True).start()
    try:
        run_service(dataclasses.replace(config.for_launcher(), patience=float(options["--patience"])), listener)
    except (PeerLostError, PeerTimeoutError):  # the ranks that it concerns raise it
        return 1
    return 0


def main() -> int:
    """What `service_arguments` runs."""
    options = dict(argument.partition("=")[::2] for argument in sys.argv[1:])
    listener = socket.socket(fileno=int(options["--listener"])) if "--listener" in options else None
    if "--host" in options:
        return exit_code_of(lambda: _run_hosted(options, listener))
    return exit_code_of(lambda: run_service(config.for_launcher(), listener))
