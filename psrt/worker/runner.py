"""The engine's Python thread, and the hand-over of work to it."""

import os
import threading
import traceback
from collections.abc import Callable, Sequence

from psrt.errors import PeerLostError, PsrtError, lack_of_resources
from psrt.worker.event_loop import EventLoop
from psrt.worker.membership import Membership
from psrt.worker.operation import Request


class Runner:
    def __init__(self, membership: Membership, loop: EventLoop) -> None:
        self._membership, self.loop = membership, loop
        self._lock, self._wake = threading.RLock(), loop.core.native.wake
        self._calls: list[Callable[[], object]] = []
        self._closing = self._stopped = self._abandoned = self._resumes = False
        self._reason: str | None = None
        self._failure: PsrtError | None = None
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name="psrt-engine", daemon=True)
        self._thread.start()

    @property
    def failed(self) -> bool:
        return self._failure is not None or os.getpid() != self._pid

    @property
    def is_running(self) -> bool:
        return not self._stopped

    def check_running(self) -> None:
        if os.getpid() != self._pid:
            raise PsrtError("psrt cannot be used from a forked child, such as a DataLoader worker")
        if self._failure:
            raise type(self._failure)(str(self._failure))
        if self._closing and threading.current_thread() is not self._thread:
            raise PsrtError("psrt has been shut down")

    def submit(self, requests: Sequence[Request]) -> None:
        with self._lock:
            self.check_running()
            self.loop.core.submit(requests)

    def call_soon(self, function: Callable[[], object]) -> None:
        with self._lock:
            if self.failed or self._stopped:
                self.check_running()
            self._calls.append(function)
        self._wake()

    def close(self, reason: str | None, resumes: bool = False, grace: float = 0.0) -> None:
        if os.getpid() != self._pid:
            return
        if grace:
            self._closing = True
            self._wake()
            self._thread.join(grace)
        with self._lock:
            failed_before = self._failure is not None
            self._closing, self._reason, self._resumes = True, reason, resumes
        self._wake()
        self._thread.join()
        if self._failure and not failed_before and reason is None and self._abandoned:
            raise self._failure

    def _take_calls(self) -> None:
        with self._lock:
            calls, self._calls, closing, reason = self._calls, [], self._closing, self._reason
        for call in calls:
            call()
        if reason is not None:
            raise PeerLostError(f"rank {self.loop.roster.rank} failed: {reason}")
        if closing:
            self.loop.leave(self._resumes)

    def _run(self) -> None:
        failure = None
        try:
            self.loop.run(self._take_calls)
        except PsrtError as error:
            failure = error
        except (MemoryError, OSError) as error:  # its own trouble, which an elastic job outlives
            failure = PeerLostError(f"rank {self.loop.roster.rank} {lack_of_resources(error)}")
        except BaseException as error:  # a bug here must not leave anyone waiting
            traceback.print_exc()
            failure = PsrtError(f"rank {self.loop.roster.rank}'s engine failed with {error!r}")
        with self._lock:
            self._failure, self._stopped = failure, True
        self._abandoned = self.loop.core.native.under_way > 0
        try:
            # Before any caller wakes: it may exit at once, and peers should hear the cause, not see a death.
            self._membership.close(failure)
        finally:
            self.loop.close(failure)
