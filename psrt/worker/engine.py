"""What other threads see of a worker: its place in the job, `submit` and `close`."""

import itertools
import os
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent import futures

from psrt.compression.state import StateStore
from psrt.config import Config, log_unused_variables
from psrt.errors import PeerLostError, PsrtError
from psrt.log import logger
from psrt.net.messages import Message, StoreRequest, Tensor
from psrt.net.sockets import Waker
from psrt.net.topology import Topology
from psrt.worker.event_loop import EventLoop
from psrt.worker.membership import Membership
from psrt.worker.observer import Observer
from psrt.worker.operation import BARRIER, JOIN, Operation
from psrt.worker.pipeline import Pipeline
from psrt.worker.stats import Stats


class Engine:
    """A job of one: no sockets and no thread."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.rank, self.topology = 0, Topology([1])
        self.stats = Stats()
        self.observer = Observer(config, self.stats)
        self._lock = threading.RLock()
        self._pipeline = Pipeline(self.topology, 0, None, None)

    @property
    def size(self) -> int:
        return self.topology.size

    @property
    def states(self) -> StateStore:
        """Other threads may touch a tensor's state while no round of it is under way."""
        return self._pipeline.states

    def call_soon(self, function: Callable[[], object]) -> None:
        """Runs it on the engine's thread, where it must not block. Raises if the job has already failed."""
        with self._lock:
            function()
            self._pipeline.start_due()

    def tell_scheduler(self, message: Message) -> None:
        self.call_soon(lambda: self._pipeline.for_scheduler.append(message))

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
            seconds = time.perf_counter() - started
            self.stats.wait_seconds += seconds
            self.observer.on_wait(seconds)

    def count_step(self) -> None:
        self.stats.steps += 1
        self.observer.on_step()

    def _meet(self, meeting: Tensor) -> None:
        operations = [Operation(meeting, None, None)]
        self.submit(operations)
        self.wait(operations)

    def barrier(self) -> None:
        self._meet(BARRIER)

    def join(self) -> int:
        """Stands in for this rank in the others' rounds until all have called it. Returns the last to do so."""
        return 0

    def ask_store(self, request: StoreRequest, seconds: float) -> bytes | None:
        """None if `seconds` passed first."""
        raise PsrtError("a job of one has no scheduler")

    @property
    def failed(self) -> bool:
        return False

    def close(self, reason: str | None = None) -> None:
        """Leaves once all submitted work is done; or, given a reason, fails the job at once."""


class NetworkEngine(Engine):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._membership = Membership(config, self.stats)
        self.rank, self.topology = self._membership.roster.rank, Topology(self._membership.roster.local_sizes)
        self.observer.on_roster(self._membership.roster, self._membership.control.endpoint)
        self._loop = EventLoop(config, self._membership, self.stats, self.observer)
        self._pipeline = self._loop.pipeline
        self._waker = Waker()
        self._calls: list[Callable[[], object]] = []
        self._inbox: list[Operation] = []
        self._requests: list[StoreRequest] = []
        self._request_numbers = itertools.count()
        self._closing = self._abandoned = False
        self._reason: str | None = None
        self._failure: PsrtError | None = None
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name="psrt-engine", daemon=True)
        self._thread.start()

    def submit(self, operations: Sequence[Operation]) -> None:
        now = time.monotonic()
        for operation in operations:
            operation.submitted_at = now
        self.observer.on_submit(operations)
        with self._lock:
            self._check_running()
            asleep = not self._inbox
            self._inbox += operations
        if asleep:
            self._waker.wake()

    def call_soon(self, function: Callable[[], object]) -> None:
        with self._lock:
            if self._failure:
                self._check_running()
            self._calls.append(function)
        self._waker.wake()

    def _check_running(self) -> None:
        if os.getpid() != self._pid:
            raise PsrtError("psrt cannot be used from a forked child, such as a DataLoader worker")
        if self._failure:
            raise type(self._failure)(str(self._failure))
        if self._closing:
            raise PsrtError("psrt has been shut down")

    @property
    def failed(self) -> bool:
        return self._failure is not None or os.getpid() != self._pid

    def join(self) -> int:
        if self.size > 1:
            self._meet(JOIN)
        return self._loop.last_to_join

    def ask_store(self, request: StoreRequest, seconds: float) -> bytes | None:
        answer: futures.Future[bytes] = futures.Future()
        with self._lock:
            self._check_running()
            self._requests.append(request._replace(number=next(self._request_numbers)))
            self._loop.store_askers[self._requests[-1].number] = answer
        self._waker.wake()
        return answer.result() if futures.wait([answer], seconds).done else None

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
            self._loop.pipeline.for_scheduler += self._requests
            self._requests = []
            calls, self._calls = self._calls, []
            closing, reason = self._closing, self._reason
        for operation in operations:
            self._loop.pipeline.submit(operation)
        for call in calls:
            call()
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
            self.observer.close()
            # Before any caller wakes: it may exit at once, and peers should hear the cause, not see a death.
            self._membership.close(failure)
            self._loop.close()
        finally:
            if failure:
                self._loop.pipeline.fail(failure)
                for operation in unsent:
                    operation.finish(failure)
                for answer in self._loop.store_askers.values():
                    answer.set_exception(failure)


def start(config: Config) -> Engine:
    """Returns once every process of the job has arrived."""
    engine = NetworkEngine(config) if config.uses_servers or config.local_size > 1 else Engine(config)
    if config.global_rank not in (None, engine.rank):
        logger.warning("BYTEPS_GLOBAL_RANK is %d, but this process is rank %d", config.global_rank, engine.rank)
    if config.local_rank == 0:
        log_unused_variables(config)
    return engine
