"""Ctrl-C for waits on autograd's device threads. The main thread, which Python tells, is then blocked in backward."""

import signal
import threading
from collections.abc import Callable

from psrt import _native

SIGNAL_SECONDS = 0.1  # Python handles Ctrl-C only between native waits


class _Watch(threading.local):
    interrupts_before: int | None = None


watch = _Watch()


def interruptible(function: Callable[[], object]) -> Callable[[], object]:
    """Its waits raise KeyboardInterrupt after a Ctrl-C from now on, if a native thread calls this and then it."""
    is_native = threading.current_thread().name.startswith("Dummy-")
    if not is_native or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        return function
    before = _native.interrupts_so_far()

    def watched() -> object:
        watch.interrupts_before = before
        try:
            return function()
        finally:
            watch.interrupts_before = None

    return watched


def await_success(wait: Callable[[float], bool]) -> None:
    """Calls `wait` with a short timeout until it returns True."""
    while not wait(SIGNAL_SECONDS):
        if watch.interrupts_before is not None and _native.interrupts_so_far() != watch.interrupts_before:
            raise KeyboardInterrupt
