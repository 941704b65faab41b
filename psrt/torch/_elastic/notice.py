"""SIGTERM, which is how a spot machine gives notice."""

import os
import signal
import threading

from psrt.log import logger
from psrt.torch._runtime import sessions

EXIT_CODE = 128 + signal.SIGTERM
_NOTICE_SECONDS = 25.0  # clouds and Kubernetes give at least 30


def leave_on_sigterm() -> None:
    """Unless the script has a handler of its own."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        return
    session, pid = sessions.current(), os.getpid()
    engine = session.engine

    def on_sigterm(*_: object) -> None:
        has_boundaries = all(owner.local_steps for owner in session.running_paces)
        if os.getpid() != pid or not (engine.is_running and has_boundaries):
            if not engine.has_left:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                signal.raise_signal(signal.SIGTERM)
        elif not engine.must_leave:
            engine.must_leave = True
            # A DataLoader's processes get the signal too, and torch would raise here as soon as one of them died.
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            timer = threading.Timer(_NOTICE_SECONDS, give_up)
            timer.daemon = True
            timer.start()

    def give_up() -> None:
        if engine.is_running:
            logger.warning("no step boundary came within %g s of SIGTERM, so this rank ends now", _NOTICE_SECONDS)
            os._exit(EXIT_CODE)

    signal.signal(signal.SIGTERM, on_sigterm)
