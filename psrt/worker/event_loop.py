"""The engine's thread: moves messages between the pipeline and the job's sockets, and keeps the clocks."""

import itertools
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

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
    LocalReport,
    Message,
    Roster,
    Stall,
    StateRequest,
    StoreAnswer,
    StoreRequest,
    Waiting,
)
from psrt.protocol.pace_messages import TurnAnswer, Weights
from psrt.protocol.topology import Topology
from psrt.transport.bulk import Payload
from psrt.transport.sockets import Waker
from psrt.worker.courier import Courier
from psrt.worker.exchange import Exchange
from psrt.worker.membership import Membership
from psrt.worker.observer import Observer
from psrt.worker.operation import BARRIER, JOIN
from psrt.worker.pipeline import Pipeline
from psrt.worker.placement import placement_for
from psrt.worker.relaxed.quorum_client import Pacing
from psrt.worker.server_links import ServerLink
from psrt.worker.state_export import answer
from psrt.worker.stats import Stats
from psrt.worker.tuning import Tuner
from psrt.worker.zero_contribution import zero_contribution

_TICK_SECONDS = 0.1
_REPORT_SECONDS = 0.5
_LONG_WAIT_SECONDS = 30.0
_MAX_STALLS_REPORTED = 2000


class EventLoop:
    def __init__(
        self,
        config: Config,
        membership: Membership,
        stats: Stats,
        observer: Observer,
        states: StateStore,
        pacing: Pacing,
    ):
        self._config, self._membership, self._control = config, membership, membership.control
        self._observer, self._servers, self.roster = observer, membership.servers, membership.roster
        topology = Topology(self.roster.local_sizes)
        machine, self._courier = topology.machine_of[self.roster.rank], None
        if self.roster.servers:
            tuner = Tuner(1, config.partition_bytes, config.credit, self._servers.round_trip())
            exchange = Exchange(placement_for(self.roster), tuner, self.roster.epoch, machine)
            self._courier = Courier(exchange, self._servers.links, machine, stats, config.codec_threads, observer)
        self.pipeline = Pipeline(topology, machine, self._courier, membership.reducer)
        self.pipeline.states = states
        self._pacing, self._stats, pacing.leaving = pacing, stats, False
        self.last_to_join = 0
        self.regroups = False  # the next barrier is a step boundary
        self._boundary: Barrier | None = None
        self._store_askers: dict[int, Future[bytes]] = {}
        self._request_numbers = itertools.count()
        self._state_requests: list[StateRequest] = []
        self._completed_at_last_report = 0
        self._leaving = self._dismissed = False
        self._goodbye_epoch = -1
        self._follow(self.roster)

    def leave(self, resumes: bool) -> None:
        """Ends the loop once every submitted operation has its result, here and on every other machine."""
        if not self._leaving:
            self._leaving = self._pacing.leaving = True
            self._control.send(Leave(self.pipeline.submitted(), resumes))
            self._confirm_results()

    def close(self) -> None:
        if self._courier:
            self._courier.close()

    def fail(self, error: PsrtError) -> None:
        self.pipeline.fail(error)
        for asker in list(self._store_askers.values()):
            asker.set_exception(error)

    def ask_store(self, request: StoreRequest, call_soon: Callable[[Callable[[], None]], None]) -> Future[bytes]:
        """From any thread."""
        numbered = request._replace(number=next(self._request_numbers))
        asker: Future[bytes] = Future()
        self._store_askers[numbered.number] = asker
        call_soon(lambda: self._control.send(numbered))
        return asker

    def run(self, waker: Waker, on_wake: Callable[[], None]) -> None:
        next_tick = next_report = time.monotonic() + _TICK_SECONDS
        poller, local_group = self._membership.poller, self._membership.local_group
        poller.watch(waker.descriptor, waker)
        if local_group:
            poller.watch(local_group.socket, local_group)
        self._on_control()
        while not self._dismissed:
            roster = self.roster
            handlers: dict[Any, Callable[[], None]] = {
                waker: on_wake,
                self._control: self._on_control,
                local_group: self._on_local,
                **{link: self._reader_of(index, link) for index, link in enumerate(self._servers.links)},
            }
            self._advance()
            while self.roster is roster and not self._dismissed:
                ready = poller.ready(next_tick - time.monotonic())
                woke = time.monotonic()
                for key in ready:
                    if self.roster is roster and not self._dismissed:
                        handlers[key]()
                self._advance()
                self._observer.on_turn(woke)
                if (now := time.monotonic()) >= next_tick and not self._dismissed:
                    next_tick = now + _TICK_SECONDS
                    self._tick()
                    if now >= next_report:
                        next_report = now + _REPORT_SECONDS
                        self._report_stalls(now)
                        self._control.send(self._observer.progress(self.pipeline.under_way(), now))

    def _tick(self) -> None:
        self._on_control()
        for message in self._servers.news():
            self._control.send(message)
        self._confirm_results()

    def _confirm_results(self) -> None:
        if self._courier:
            self._courier.confirm()

    def _advance(self) -> None:
        pipeline, local_group = self.pipeline, self._membership.local_group
        if self._state_requests:
            self._state_requests = [request for request in self._state_requests if not self._answer(request)]
        if self._pacing:
            self._keep_pace()
        while pipeline.start_due() or pipeline.staged or pipeline.reduced:
            if local_group and (pipeline.staged or pipeline.reduced):
                report = LocalReport(self._config.local_rank, tuple(pipeline.staged), tuple(pipeline.reduced))
                pipeline.staged, pipeline.reduced = [], []
                for order in local_group.report(report):
                    pipeline.on_order(order)
        if pipeline.demands:
            self._control.send(Demands(tuple(pipeline.demands)))
            pipeline.demands = []
        while pipeline.for_scheduler:
            message = pipeline.for_scheduler.pop(0)
            if isinstance(message, Barrier) and self.regroups:
                self._boundary, self.regroups = message._replace(regroups=True), False
            else:
                self._control.send(message)
        # Ranks and rounds may be numbered afresh at a boundary, so nothing may be under way across it.
        if self._boundary and all(operation.tensor is BARRIER for operation in pipeline.under_way()):
            self._control.send(self._boundary)
            self._boundary = None
        if self._courier:
            self._courier.send()
        if self._leaving and self._goodbye_epoch < self.roster.epoch and self._has_finished():
            self._goodbye_epoch = self.roster.epoch
            self._control.send(Goodbye(bool(pipeline.states or self._pacing), self.roster.epoch))

    def _keep_pace(self) -> None:
        pacing = self._pacing
        for operation in pacing.operations:
            operation.submitted_at = time.monotonic()
            self.pipeline.submit(operation)
        for server, message, payload in pacing.outgoing:
            self._stats.bytes_sent += self._servers.links[server].send(message, Payload(payload))
        pacing.operations, pacing.outgoing = [], []

    def _has_finished(self) -> bool:
        return self.pipeline.idle and (self._courier is None or self._courier.exchange.settled)

    def _answer(self, request: StateRequest) -> bool:
        operations = answer(request, self.pipeline.states, self.pipeline.under_way())
        for operation in operations or ():
            operation.submitted_at = time.monotonic()
            self.pipeline.submit(operation)
        return operations is not None

    def _on_control(self) -> None:
        for message in self._control.receive():
            self._on_message(message)

    def _on_message(self, message: Message) -> None:
        if isinstance(message, Barrier):
            self.pipeline.release(BARRIER)
        elif isinstance(message, Roster):
            self._follow(message)
        elif isinstance(message, TurnAnswer):
            self._pacing.on_answer(message)
        elif isinstance(message, Join):
            self.pipeline.collect_demands()
        elif isinstance(message, Demands):
            self._contribute_zeros(message)
        elif isinstance(message, Joined):
            self.last_to_join, self.pipeline.demands = message.last_rank, None
            self.pipeline.release(JOIN)
        elif isinstance(message, StoreAnswer) and message.number in self._store_askers:
            self._store_askers.pop(message.number).set_result(message.value)
        elif isinstance(message, StateRequest):
            self._state_requests.append(message)
        elif isinstance(message, Goodbye):
            self._dismissed = True

    def _follow(self, roster: Roster) -> None:
        regrouped, self.roster = roster.generation != self.roster.generation, roster
        topology = Topology(roster.local_sizes)
        machine = topology.machine_of[roster.rank]
        self._servers.follow(roster)
        self._pacing.on_roster(roster)
        self._observer.on_roster(roster, self._control.endpoint)
        if self._courier:
            self._courier.recover(placement_for(roster), self._servers.links, roster.epoch, machine, afresh=regrouped)
        if regrouped:
            self._state_requests = []
            if self._membership.local_group:
                self._membership.local_group.regroup(topology, machine)
            self.pipeline.regroup(topology, machine)

    def _contribute_zeros(self, message: Demands) -> None:
        rank, now = self.roster.rank, time.monotonic()
        for operation in self.pipeline.under_way():
            if operation.tensor is JOIN:
                operation.submitted_at = now  # the others are making progress, so nobody is late
        for demand in message.demands:
            tensor = wire.unpack_tensor(demand.tensor)
            if rank in (tensor.ranks or (rank,)) and demand.round == self.pipeline.next_round(tensor.name):
                operation = zero_contribution(demand, rank)
                operation.submitted_at = now
                self.pipeline.submit(operation)

    def _on_local(self) -> None:
        assert self._membership.local_group is not None
        for order in self._membership.local_group.receive():
            self.pipeline.on_order(order)

    def _reader_of(self, index: int, link: ServerLink) -> Callable[[], None]:
        def read() -> None:
            assert self._courier is not None
            for message, payload in link.receive():
                if isinstance(message, Weights):
                    self._pacing.on_weights(message, payload)
                    continue
                for transfer in self._courier.receive(index, message, payload, time.monotonic()):
                    self.pipeline.on_carried(transfer)

        return read

    def _report_stalls(self, now: float) -> None:
        """Tells the scheduler, which can see who is missing. A job that is moving reports only long waits."""
        moving = self.pipeline.completed != self._completed_at_last_report
        self._completed_at_last_report = self.pipeline.completed
        stalls = []
        for operation in self.pipeline.under_way():
            seconds, limit = now - operation.submitted_at, operation.timeout or self._config.timeout
            if seconds >= (min(_LONG_WAIT_SECONDS, limit / 2) if moving else _REPORT_SECONDS):
                name, *_, ranks, label = operation.tensor
                awaited = self._courier.exchange.awaited_servers(name) if self._courier else ()
                servers = tuple(self.roster.servers[index].number for index in awaited)
                stalls.append(Stall(name, operation.round, label, ranks, seconds, float(limit), servers))
        if stalls:
            stalls.sort(key=lambda stall: stall.limit - stall.seconds)
            self._control.send(Waiting(tuple(stalls[:_MAX_STALLS_REPORTED])))
