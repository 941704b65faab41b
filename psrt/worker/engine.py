"""What other threads see of a worker: its place in the job, `submit` and `close`."""

import os
import time
from collections.abc import Callable, Sequence
from concurrent import futures

from psrt.compression.state import StateStore
from psrt.config import Config, log_unused_variables
from psrt.errors import PeerLostError, PsrtError
from psrt.log import logger
from psrt.protocol.messages import Message, Roster, StoreRequest, TensorSpec, Waitlisted
from psrt.protocol.topology import Topology
from psrt.worker.core import Core, LoneCore
from psrt.worker.event_loop import EventLoop
from psrt.worker.membership import LastJob, Membership
from psrt.worker.observer import Observer
from psrt.worker.operation import Operation, Request
from psrt.worker.pacing import Pacing
from psrt.worker.registry import BARRIER, JOIN
from psrt.worker.releases import Releases
from psrt.worker.runner import Runner
from psrt.worker.sends import Sends
from psrt.worker.stats import Meter, Stats


class Engine:
    """Without a runner it is a job of one, with no sockets and no thread. So is a newcomer, until it is admitted."""

    def __init__(self, config: Config) -> None:
        self.config, self._pid = config, os.getpid()
        self.rank, self.topology, self.generation = 0, Topology([1]), 0
        self.meter, self.pacing = Meter(), Pacing()
        self.states = StateStore()  # other threads may touch a tensor's while no round of it is under way
        self.releases, self.sends = Releases(self.states, self.pacing), Sends(self.tell_scheduler)
        self.observer = Observer(config, self.meter)
        self.waitlisted: Waitlisted | None = None
        self._alone = LoneCore(self.states.native, self.meter)
        self._membership: Membership | None = None
        self._runner: Runner | None = None
        self.suspended = False
        self.must_leave = self.has_left = False  # at a step boundary
        self._last_job = LastJob()

    def connect(self, config: Config, resumes: bool = False) -> None:
        """Returns once every process of the job has arrived, or at once if the job is already running."""
        self.config, self.suspended, self.has_left = config, False, False
        if config.uses_servers or config.local_size > 1:
            self._membership = Membership(config, self.states, self.meter, resumes, self._last_job)
            self.waitlisted = self._membership.waitlisted
            if not self.waitlisted:
                self._run(self._membership)

    def _run(self, membership: Membership) -> None:
        parts = self.meter, self.observer, self.states, self.pacing, self.releases, self.sends
        loop = EventLoop(self.config, membership, *parts)
        self._take_place(loop.roster)
        self._runner = Runner(membership, loop)

    def _take_place(self, roster: Roster) -> None:
        self.rank, self.topology, self.generation = roster.rank, Topology(roster.local_sizes), roster.generation

    @property
    def size(self) -> int:
        return self.topology.size

    @property
    def core(self) -> Core:
        return self._runner.loop.core if self._runner else self._alone

    @property
    def stats(self) -> Stats:
        return self.meter.read()

    @property
    def has_scheduler(self) -> bool:
        return self._runner is not None

    @property
    def failed(self) -> bool:
        return self._runner is not None and self._runner.failed

    @property
    def is_forked(self) -> bool:
        return self._pid != os.getpid()

    @property
    def is_running(self) -> bool:
        return self._runner is not None and self._runner.is_running

    def call_soon(self, function: Callable[[], object]) -> None:
        """Runs it on the engine's thread, where it must not block. Raises if the job has already failed."""
        if self._runner:
            return self._runner.call_soon(function)
        function()

    def tell_scheduler(self, message: Message) -> None:
        if runner := self._runner:
            runner.call_soon(lambda: runner.loop.control.send(message))

    def submit(self, requests: Sequence[Request]) -> None:
        """Raises if the job has already failed."""
        if self._runner:
            return self._runner.submit(requests)
        if self.suspended:
            raise PsrtError("psrt is suspended: call resume() first")
        self._alone.submit(requests)

    def when_done(self, request: Request, callback: Callable[[], object]) -> None:
        """It runs at once or on the engine's thread, and must not block."""
        self.core.when_done(request, callback)

    def wait(self, requests: Sequence[Request]) -> None:
        started = time.perf_counter()
        try:
            for request in reversed(requests):  # the last is likely to finish last, so this wakes once
                if self.pacing:
                    self.pacing.wait(request.wait)
                request.wait()
        finally:
            self.count_wait(time.perf_counter() - started)

    def count_wait(self, seconds: float) -> None:
        self.meter.wait_seconds += seconds
        self.observer.on_wait(seconds)

    def count_step(self) -> None:
        if self.waitlisted:
            raise PsrtError("this worker came to a running job, and must call elastic.State.sync() before it trains")
        self.meter.steps += 1
        self.observer.on_step()
        for release in () if self._runner else self.releases.to_report():
            self.releases.free(release)

    def _meet(self, meeting: TensorSpec) -> None:
        operations = [Operation(meeting, None, None)]
        self.submit(operations)
        self.wait(operations)

    def barrier(self) -> None:
        self._meet(BARRIER)

    def sync(self) -> bool:
        """A barrier at which the dead lose their ranks and newcomers get theirs. Returns whether that happened.

        Afterwards this machine `has_left`, if any of its ranks had to.
        """
        if self.waitlisted and self._membership:
            self._membership.await_admission()
            self.waitlisted = None
            self._run(self._membership)
        elif self._runner and self.config.min_workers:
            self._runner.loop.regroups, self._runner.loop.departs = True, self.must_leave
            try:
                self.barrier()
            except PsrtError:
                if not self._runner.loop.dismissed:
                    raise
                self.must_leave, self.has_left = False, True
                self.suspend()
                return False
            if self._runner.loop.roster.generation == self.generation:
                return False
            self._take_place(self._runner.loop.roster)
        else:
            return False
        self.barrier()  # no rank may use the new numbers before its machine's local rank 0 knows them
        return True

    def join(self) -> int:
        """Stands in for this rank in the others' rounds until all have called it. Returns the last to do so."""
        if self._runner is None or self.size == 1:
            return 0
        self._meet(JOIN)
        return self._runner.loop.last_to_join

    def ask_store(self, request: StoreRequest, seconds: float) -> bytes | None:
        """None if `seconds` passed first."""
        if self.waitlisted and self._membership:
            return self._membership.control.ask_store(request, seconds)
        if self._runner is None:
            raise PsrtError("a job of one has no scheduler")
        answer = self._runner.loop.ask_store(request, self._runner.call_soon)
        return answer.result() if futures.wait([answer], seconds).done else None

    def suspend(self) -> None:
        """Leaves the job but keeps this rank's state, for `connect` to join another."""
        if self._runner:
            self._runner.close(None, resumes=self.config.uses_servers)
        elif self._membership:
            self._membership.close(PeerLostError("it left before it was admitted"))
        if self._membership and self.config.uses_servers:
            self._last_job = LastJob(
                self._membership.control.endpoint, "" if self.waitlisted else self._membership.roster.key
            )
        self._runner = self._membership = self.waitlisted = None
        self.rank, self.topology, self.suspended = 0, Topology([1]), True

    def close(self, reason: str | None = None, grace: float = 0.0) -> None:
        """Leaves once all submitted work is done. Given a reason, fails the job if it has not left after `grace`."""
        try:
            if self._runner:
                self._runner.close(reason, grace=grace)
            elif self._membership:
                self._membership.close(PeerLostError("it left before it was admitted"))
            self._alone.finish(0 if reason else self.config.timeout)
        finally:
            self.observer.close()


def start(config: Config) -> Engine:
    engine = Engine(config)
    engine.connect(config)
    if config.global_rank not in (None, engine.rank) and not engine.waitlisted:
        logger.warning("BYTEPS_GLOBAL_RANK is %d, but this process is rank %d", config.global_rank, engine.rank)
    if config.local_rank == 0:
        log_unused_variables(config)
    return engine
