"""The engine's Python thread: it speaks with the scheduler, keeps the clocks, and tells the core what they decide."""

import itertools
import math
import time
from collections.abc import Callable
from concurrent.futures import Future

from psrt import _native
from psrt.compression.state import StateStore
from psrt.config import Config
from psrt.errors import PsrtError
from psrt.protocol import wire
from psrt.protocol.messages import (
    Barrier,
    Demands,
    Goodbye,
    Join,
    Joined,
    Leave,
    Message,
    Patience,
    Release,
    Roster,
    RoundCount,
    SendCount,
    SenderLeft,
    Stall,
    StateRequest,
    StoreAnswer,
    StoreRequest,
    Waiting,
    WatchSends,
)
from psrt.protocol.pace_messages import PaceAnswer
from psrt.protocol.placement import server_machines, shares_in
from psrt.worker.membership import Membership
from psrt.worker.observer import Observer
from psrt.worker.pacing import Pacing
from psrt.worker.registry import BARRIER, JOIN
from psrt.worker.releases import Releases
from psrt.worker.sends import Sends
from psrt.worker.state_export import answer
from psrt.worker.stats import Meter
from psrt.worker.zero_contribution import zero_contributions

_TICK_SECONDS = 0.1
_REPORT_SECONDS = 0.5
_LONG_WAIT_SECONDS = 30.0
_MAX_STALLS_REPORTED = 2000
_NAMES_REPORTED_ON_LEAVING = 20_000


class EventLoop:
    def __init__(
        self,
        config: Config,
        membership: Membership,
        meter: Meter,
        observer: Observer,
        states: StateStore,
        pacing: Pacing,
        releases: Releases,
        sends: Sends,
    ):
        self._config, self._membership, self.control = config, membership, membership.control
        self._observer, self._servers, self.roster = observer, membership.servers, membership.roster
        self.core, self._native, self._states = membership.core, membership.core.native, states
        self._pacing, self._meter, pacing.leaving = pacing, meter, False
        self._releases, self._sends = releases, sends
        self.last_to_join = 0
        self.regroups = False  # the next barrier is a step boundary
        self.departs = False  # and this machine leaves there
        self._boundary: Barrier | None = None
        self._store_askers: dict[int, Future[bytes]] = {}
        self._request_numbers = itertools.count()
        self._state_requests: list[StateRequest] = []
        self._completed_at_last_report = 0
        self._leaving = self.dismissed = False
        self._goodbye_epoch = -1
        self._restart_counts()
        self._follow(self.roster)

    def leave(self, resumes: bool) -> None:
        """Ends the loop once every submitted operation has its result, here and on every other machine."""
        if not (self._leaving or self._pacing.has_unsent):
            self._leaving = self._pacing.leaving = True
            submitted = itertools.starmap(RoundCount, self._native.submitted(_NAMES_REPORTED_ON_LEAVING))
            self.control.send(Leave(tuple(submitted), resumes, self._pacing.lingers))
            self._native.confirm()

    def close(self, error: PsrtError | None) -> None:
        self.core.close(error)
        for asker in list(self._store_askers.values()) if error else ():
            asker.set_exception(error)

    def ask_store(self, request: StoreRequest, call_soon: Callable[[Callable[[], None]], None]) -> Future[bytes]:
        """From any thread."""
        numbered = request._replace(number=next(self._request_numbers))
        asker: Future[bytes] = Future()
        self._store_askers[numbered.number] = asker
        call_soon(lambda: self.control.send(numbered))
        return asker

    def run(self, on_wake: Callable[[], None]) -> None:
        next_tick = next_report = time.monotonic()
        control_is_ready = True
        while True:
            woke = time.monotonic()
            on_wake()
            if control_is_ready or woke >= next_tick:
                self._on_control()
            if self.dismissed:
                return
            self._advance()
            self._observer.on_turn(woke)
            if woke >= next_tick:
                next_tick = woke + _TICK_SECONDS
                self._tick()
                if woke >= next_report:
                    next_report = woke + _REPORT_SECONDS
                    self._report_stalls()
                    self.control.send(self._observer.progress())
            control_is_ready = self._membership.wait(min(next_tick, self._pacing.alarm) - time.monotonic())

    def _tick(self) -> None:
        for message in (*self._servers.news(), *(() if self._leaving else self._releases.to_report())):
            self.control.send(message)
        self._servers.widen(self._native.window)

    def _advance(self) -> None:
        for weights, payload in self._servers.receive():
            self._meter.counters.add(bytes_received=len(payload))
            self._pacing.on_weights(weights, payload)
        if self._pacing:
            self._keep_pace()
        meetings, demands = self.core.dispatch()
        if demands:
            self.control.send(Demands(tuple(demands)))
        for name, round in meetings:
            if name == BARRIER.name and self.regroups:
                self._boundary, self.regroups = Barrier(round, regroups=True, leaves=self.departs), False
            else:
                self.control.send(Barrier(round) if name == BARRIER.name else Join())
        awaits_quiet = bool(self._state_requests or self._boundary or self._leaving)
        self._native.set_watched(awaits_quiet)
        if awaits_quiet:
            self._look_for_quiet()

    def _look_for_quiet(self) -> None:
        self._state_requests = [request for request in self._state_requests if not self._answer(request)]
        # Ranks and rounds may be numbered afresh at a boundary, so nothing but its barrier may be under way across it.
        if self._boundary and self._native.under_way == 1:
            self.control.send(self._boundary)
            self._boundary = None
        if self._leaving and self._goodbye_epoch < self.roster.epoch and self._has_finished():
            self._goodbye_epoch = self.roster.epoch
            self.control.send(Goodbye(bool(self._states) or self._pacing.lingers, self.roster.epoch))

    def _keep_pace(self) -> None:
        pacing = self._pacing
        pacing.on_time(time.monotonic())
        for server, message, payload in pacing.outgoing:
            self._membership.io.send_to_server(server, wire.pack(message), payload)
        pacing.outgoing = []

    def _has_finished(self) -> bool:
        return not self._native.under_way and self._native.settled

    def _answer(self, request: StateRequest) -> bool:
        operations = answer(request, self._states, self._native)
        self.core.submit(operations or ())
        return operations is not None

    def _on_control(self) -> None:
        for message in self.control.receive():
            self._on_message(message)

    def _on_message(self, message: Message) -> None:
        if isinstance(message, Barrier):
            self._native.release(BARRIER.name)
        elif isinstance(message, Roster):
            self._follow(message)
        elif isinstance(message, PaceAnswer):
            self._pacing.on_answer(message)
        elif isinstance(message, Join):
            self._native.collect_demands(True)
        elif isinstance(message, Demands):
            self._native.restart_clock(JOIN.name)  # the others are making progress, so nobody is late
            for operation in zero_contributions(message, self.roster.rank, self._native):
                self.core.submit([operation])
        elif isinstance(message, Joined):
            self.last_to_join = message.last_rank
            self._native.collect_demands(False)
            self._native.release(JOIN.name)
        elif isinstance(message, StoreAnswer) and message.number in self._store_askers:
            self._store_askers.pop(message.number).set_result(message.value)
        elif isinstance(message, StateRequest):
            self._state_requests.append(message)
        elif isinstance(message, Release):
            self._releases.free(message)
        elif isinstance(message, WatchSends | SendCount | SenderLeft):
            self._sends.on_message(message)
        elif isinstance(message, Patience):
            self._membership.io.sockets.patience = message.seconds
        elif isinstance(message, Goodbye):
            self.dismissed = True

    def _follow(self, roster: Roster) -> None:
        regrouped, self.roster = roster.generation != self.roster.generation, roster
        self._servers.follow(roster)
        self._pacing.on_roster(roster)
        self._observer.on_roster(roster, self.control.root, self._native)
        shares, machines = shares_in(roster), server_machines(roster)
        epoch = _native.Epoch(roster.epoch, roster.local_sizes, roster.rank, shares, regrouped, machines)
        self._membership.io.begin_epoch(epoch, [server.number for server in roster.servers])
        if regrouped:
            self._state_requests = []
            self._restart_counts()
            self._native.release(BARRIER.name)
        for rank in (rank for rank, member in enumerate(roster.members) if member < 0):
            self._sends.on_message(SenderLeft(rank))

    def _restart_counts(self) -> None:
        self._releases.report_again()
        self._sends.restart(self.roster.rank)

    def _report_stalls(self) -> None:
        """Tells the scheduler, which can see who is missing. A job that is moving reports only long waits."""
        before, self._completed_at_last_report = self._completed_at_last_report, self._native.completed
        age = (_REPORT_SECONDS, math.inf) if before == self._completed_at_last_report else (_LONG_WAIT_SECONDS, 0.5)
        stalls = []
        for packed, round, seconds, limit, awaited in self._native.stalls(
            time.monotonic(), self._config.timeout, *age, _MAX_STALLS_REPORTED
        ):
            tensor, servers = wire.unpack_tensor(packed), tuple(self.roster.servers[index].number for index in awaited)
            stalls.append(Stall(tensor.name, round, tensor.label, tensor.ranks, seconds, limit, servers, tensor.origin))
        if stalls:
            self.control.send(Waiting(tuple(stalls)))
