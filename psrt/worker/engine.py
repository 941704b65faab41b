"""What other threads see of a worker: its place in the job, `submit` and `close`."""

import os
import threading
import time
import traceback
from collections.abc import Sequence

from psrt.config import Config
from psrt.errors import PeerLostError, PsrtError
from psrt.net.sockets import Waker
from psrt.net.topology import Topology
from psrt.worker.event_loop import EventLoop
from psrt.worker.membership import Membership
from psrt.worker.operation import BARRIER, Operation
from psrt.worker.pipeline import Pipeline
from psrt.worker.stats import Stats


class Engine:
    """A job of one: no sockets and no thread."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.rank, self.topology = 0, Topology([1])
        self.stats = Stats()
        self._lock = threading.RLock()
        self._pipeline = Pipeline(self.topology, 0, None, None)

    @property
    def size(self) -> int:
        return self.topology.size

    def submit(self, operations: Sequence[Operation]) -> None:
        """Raises if the job has already failed."""
        with self._lock:
            for operation in operations:
                self._pipeline.submit(operation)
            self._pipeline.start_due()

    def wait(self, operations: Sequence[Operation]) -> None:
        started = time.perf_counter()
        try:
            for operation in reversed(operations):  # the last is likely to finish last, so this wakes once
                operation.wait()
        finally:
            self.stats.wait_seconds += time.perf_counter() - started

    def barrier(self) -> None:
        operations = [Operation(BARRIER, None, None)]
        self.submit(operations)
        self.wait(operations)

    def close(self, reason: str | None = None) -> None:
        """Leaves once all submitted work is done; or, given a reason, fails the job at once."""


class NetworkEngine(Engine):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._membership = Membership(config, self.stats)
        self.rank, self.topology = self._membership.roster.rank, Topology(self._membership.roster.local_sizes)
        self._loop = EventLoop(config, self._membership, self.stats)
        self._waker = Waker()
        self._inbox: list[Operation] = []
        self._closing = self._abandoned = False
        self._reason: str | None = None
        self._failure: PsrtError | None = None
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name="psrt-engine", daemon=True)
        self._thread.start()

    def submit(self, operations: Sequence[Operation]) -> None:
        if os.getpid() != self._pid:
            raise PsrtError("psrt cannot be used from a forked child, such as a DataLoader worker")
        now = time.monotonic()
        for operation in operations:
            operation.submitted_at = now
        with self._lock:
            if self._failure:
                raise type(self._failure)(str(self._failure))
            if self._closing:
                raise PsrtError("psrt has been shut down")
            asleep = not self._inbox
            self._inbox += operations
        if asleep:
            self._waker.wake()

    def close(self, reason: str | None = None) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            failed_before = self._failure is not None
            self._closing, self._reason = True, reason
        self._waker.wake()
        self._thread.join()
        self._waker.close()
        if self._failure and not failed_before and reason is None and self._abandoned:
            raise self._failure

    def _take_inbox(self) -> None:
        self._waker.clear()
        with self._lock:
            operations, self._inbox = self._inbox, []
            closing, reason = self._closing, self._reason
        for operation in operations:
            self._loop.pipeline.submit(operation)
        if reason is not None:
            raise PeerLostError(f"rank {self.rank} failed: {reason}")
        if closing:
            self._loop.leave()

    def _run(self) -> None:
        failure = None
        try:
            self._loop.run(self._waker, self._take_inbox)
        except PsrtError as error:
            failure = error
        except BaseException as error:  # a bug here must not leave anyone waiting
            traceback.print_exc()
            failure = PsrtError(f"rank {self.rank}'s engine failed with {error!r}")
        with self._lock:
            self._failure = failure
            unsent, self._inbox = self._inbox, []
        self._abandoned = bool(unsent) or not self._loop.pipeline.idle
        try:
            # Before any caller wakes: it may exit at once, and peers should hear the cause, not see a death.
            self._membership.close(failure)
        finally:
            if failure:
                self._loop.pipeline.fail(failure)
                for operation in unsent:
                    operation.finish(failure)


def start(config: Config) -> Engine:
    """Returns once every process of the job has arrived."""
    return NetworkEngine(config) if config.uses_servers or config.local_size > 1 else Engine(config)
