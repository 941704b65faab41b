"""The engine's thread, and the hand-over of work to it."""

import os
import threading
import traceback
from collections.abc import Callable, Sequence

from psrt.errors import PeerLostError, PsrtError
from psrt.transport.sockets import Waker
from psrt.worker.event_loop import EventLoop
from psrt.worker.membership import Membership
from psrt.worker.operation import Operation


class Runner:
    def __init__(self, membership: Membership, loop: EventLoop) -> None:
        self._membership, self.loop = membership, loop
        self._lock, self._waker = threading.Lock(), Waker()
        self._inbox: list[Operation] = []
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

    def check_running(self) -> None:
        if os.getpid() != self._pid:
            raise PsrtError("psrt cannot be used from a forked child, such as a DataLoader worker")
        if self._failure:
            raise type(self._failure)(str(self._failure))
        if self._closing and threading.current_thread() is not self._thread:
            raise PsrtError("psrt has been shut down")

    def submit(self, operations: Sequence[Operation]) -> None:
        with self._lock:
            self.check_running()
            asleep = not self._inbox
            self._inbox += operations
        if asleep:
            self._waker.wake()

    def call_soon(self, function: Callable[[], object]) -> None:
        with self._lock:
            if self.failed or self._stopped:
                self.check_running()
            self._calls.append(function)
        self._waker.wake()

    def close(self, reason: str | None, resumes: bool = False) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            failed_before = self._failure is not None
            self._closing, self._reason, self._resumes = True, reason, resumes
        self._waker.wake()
        self._thread.join()
        self._waker.close()
        if self._failure and not failed_before and reason is None and self._abandoned:
            raise self._failure

    def _take_inbox(self) -> None:
        self._waker.clear()
        with self._lock:
            operations, self._inbox, calls, self._calls = self._inbox, [], self._calls, []
            closing, reason = self._closing, self._reason
        for operation in operations:
            self.loop.pipeline.submit(operation)
        for call in calls:
            call()
        if reason is not None:
            raise PeerLostError(f"rank {self.loop.roster.rank} failed: {reason}")
        if closing:
            self.loop.leave(self._resumes)

    def _run(self) -> None:
        failure = None
        try:
            self.loop.run(self._waker, self._take_inbox)
        except PsrtError as error:
            failure = error
        except BaseException as error:  # a bug here must not leave anyone waiting
            traceback.print_exc()
            failure = PsrtError(f"rank {self.loop.roster.rank}'s engine failed with {error!r}")
        with self._lock:
            self._failure, self._stopped = failure, True
            unsent, self._inbox = self._inbox, []
        self._abandoned = bool(unsent) or not self.loop.pipeline.idle
        try:
            # Before any caller wakes: it may exit at once, and peers should hear the cause, not see a death.
            self._membership.close(failure)
            self.loop.close()
        finally:
            if failure:
                self.loop.fail(failure)
                for operation in unsent:
                    operation.finish(failure)
