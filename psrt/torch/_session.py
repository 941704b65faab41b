"""This process's membership of a job, from `init()` to `shutdown()`."""

import atexit
import itertools
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from types import TracebackType

from psrt import config, log
from psrt.compression.spec import parse_spec
from psrt.errors import PsrtError, SetupError
from psrt.worker import engine

# Names for calls that match by order come round again, so that no table grows with the length of the run.
_NAMES_PER_SEQUENCE = 128


class Session:
    def __init__(self) -> None:
        settings = config.for_worker()
        parse_spec(settings.compression, "PSRT_COMPRESSION")
        log.configure(settings.log_level)
        self.engine = engine.start(settings)
        self._counters: dict[str, Iterator[int]] = defaultdict(itertools.count)

    def next_number(self, sequence: str) -> int:
        return next(self._counters[sequence])

    def next_name(self, sequence: str) -> str:
        return f"{sequence} #{self.next_number(sequence) % _NAMES_PER_SEQUENCE}"


_lock = threading.RLock()
_session: Session | None = None
_hooks_installed = False


def current() -> Session:
    if _session is None:
        raise PsrtError("psrt is not running: call psrt.torch.init() first")
    return _session


def is_running() -> bool:
    return _session is not None


def start() -> Session:
    global _session
    with _lock:
        install_exit_hooks()
        if _session is None:
            _session = Session()
        return _session


def stop(reason: str | None = None) -> None:
    global _session
    with _lock:
        session, _session = _session, None
    if session:
        session.engine.close(reason)


def install_exit_hooks() -> None:
    """An uncaught set-up mistake prints one line. Any uncaught error fails the job under this rank's name."""
    global _hooks_installed
    if _hooks_installed:
        return
    _hooks_installed = True
    previous = sys.excepthook
    uncaught: list[str] = []

    def on_uncaught(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if not hasattr(sys, "ps1"):  # an interactive session lives on
            uncaught.append(f"{kind.__name__}: {str(error)[:1000]}".removesuffix(": "))
        if isinstance(error, SetupError):
            log.report(error)
        else:
            previous(kind, error, trace)

    def on_exit() -> None:
        try:
            stop(uncaught[0] if uncaught else None)
        except PsrtError as error:
            log.report(error)

    sys.excepthook = on_uncaught
    atexit.register(on_exit)
