"""The engine's thread: moves messages between the pipeline and the job's sockets, and keeps the clocks."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import zmq

from psrt.config import Config
from psrt.errors import PeerLostError
from psrt.net import wire
from psrt.net.messages import (
    Barrier,
    Demands,
    Goodbye,
    Join,
    Joined,
    Leave,
    LocalReport,
    Stall,
    StateRequest,
    StoreAnswer,
    Waiting,
)
from psrt.net.sockets import Waker
from psrt.net.topology import Topology
from psrt.worker.courier import Courier
from psrt.worker.exchange import Exchange
from psrt.worker.membership import Membership
from psrt.worker.observer import Observer
from psrt.worker.operation import BARRIER, JOIN
from psrt.worker.pipeline import Pipeline
from psrt.worker.placement import Placement, server_shares
from psrt.worker.server_links import ServerLink
from psrt.worker.stand_in import stand_in
from psrt.worker.state_export import answer
from psrt.worker.stats import Stats
from psrt.worker.tuning import Tuner

_TICK_SECONDS = 0.5
_LONG_WAIT_SECONDS = 30.0
_MAX_STALLS_REPORTED = 2000
_VERDICT_SECONDS = 3.0  # after a connection ends: time for the scheduler to say who died


class EventLoop:
    def __init__(self, config: Config, membership: Membership, stats: Stats, observer: Observer) -> None:
        self._observer = observer
        self._config, self._membership, self._control = config, membership, membership.control
        roster = membership.roster
        self._courier = None
        if roster.servers:
            shares = server_shares(roster.machine_addresses, [server.address for server in roster.servers])
            tuner = Tuner(sum(map(bool, shares)), config.partition_bytes, config.credit, membership.round_trip)
            exchange = Exchange(Placement(shares), tuner, roster.epoch, config.machine)
            self._courier = Courier(exchange, membership.links, config.machine, stats, config.codec_threads, observer)
        self.pipeline = Pipeline(Topology(roster.local_sizes), config.machine, self._courier, membership.reducer)
        self.last_to_join = 0
        self.store_askers: dict[int, Future[bytes]] = {}
        self._state_requests: list[StateRequest] = []
        self._completed_at_last_tick = 0
        self._lost_link: tuple[float, ServerLink] | None = None
        self._leaving = self._said_goodbye = self._dismissed = False

    def leave(self) -> None:
        """Ends the loop once every submitted operation has its result."""
        if not self._leaving:
            self._leaving = True
            self._control.send(Leave(self.pipeline.submitted()))

    def close(self) -> None:
        if self._courier:
            self._courier.close()

    def run(self, waker: Waker, on_wake: Callable[[], None]) -> None:
        handlers: dict[Any, Callable[[], None]] = dict.fromkeys(self._control.sockets, self._on_control)
        handlers[waker.descriptor] = on_wake
        if self._membership.local_group:
            handlers[self._membership.local_group.socket] = self._on_local
        for link in self._membership.links:
            handlers[link.socket] = self._reader_of(link)
        poller = zmq.Poller()
        for source in handlers:
            poller.register(source, zmq.POLLIN)
        next_tick = time.monotonic() + _TICK_SECONDS
        while True:
            ready = poller.poll(int(max(0.0, next_tick - time.monotonic()) * 1000) + 1)
            woke = time.monotonic()
            for source, _ in ready:
                handlers[source]()
                if self._dismissed:
                    return
            self._advance()
            self._observer.on_turn(woke)
            if (now := time.monotonic()) >= next_tick:
                next_tick = now + _TICK_SECONDS
                self._check_links(now)
                self._report_stalls(now)
                self._control.send(self._observer.progress(self.pipeline.under_way(), now))

    def _advance(self) -> None:
        pipeline, local_group = self.pipeline, self._membership.local_group
        self._state_requests = [request for request in self._state_requests if not self._answer(request)]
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
            self._control.send(pipeline.for_scheduler.pop(0))
        if self._courier:
            self._courier.send()
        if self._leaving and pipeline.idle and not self._said_goodbye:
            self._said_goodbye = True
            self._control.send(Goodbye(lingers=bool(pipeline.states)))

    def _answer(self, request: StateRequest) -> bool:
        operations = answer(request, self.pipeline.states, self.pipeline.under_way())
        for operation in operations or ():
            operation.submitted_at = time.monotonic()
            self.pipeline.submit(operation)
        return operations is not None

    def _on_control(self) -> None:
        for message in self._control.receive():
            if isinstance(message, Barrier):
                self.pipeline.release(BARRIER)
            elif isinstance(message, Join):
                self.pipeline.collect_demands()
            elif isinstance(message, Demands):
                self._stand_in(message)
            elif isinstance(message, Joined):
                self.last_to_join, self.pipeline.demands = message.last_rank, None
                self.pipeline.release(JOIN)
            elif isinstance(message, StoreAnswer) and message.number in self.store_askers:
                self.store_askers.pop(message.number).set_result(message.value)
            elif isinstance(message, StateRequest):
                self._state_requests.append(message)
            elif isinstance(message, Goodbye):
                self._dismissed = True

    def _stand_in(self, message: Demands) -> None:
        rank, now = self._membership.roster.rank, time.monotonic()
        for operation in self.pipeline.under_way():
            if operation.tensor is JOIN:
                operation.submitted_at = now  # the others are making progress, so nobody is late
        for demand in message.demands:
            tensor = wire.unpack_tensor(demand.tensor)
            if rank in (tensor.ranks or (rank,)) and demand.round == self.pipeline.next_round(tensor.name):
                operation = stand_in(demand, rank)
                operation.submitted_at = now
                self.pipeline.submit(operation)

    def _on_local(self) -> None:
        assert self._membership.local_group is not None
        for order in self._membership.local_group.receive():
            self.pipeline.on_order(order)

    def _reader_of(self, link: ServerLink) -> Callable[[], None]:
        def read() -> None:
            assert self._courier is not None
            for message, payload in link.receive():
                for transfer in self._courier.receive(link.server, message, payload, time.monotonic()):
                    self.pipeline.on_carried(transfer)

        return read

    def _check_links(self, now: float) -> None:
        if self._said_goodbye:
            return
        if self._lost_link is None:
            self._lost_link = next(((now, link) for link in self._membership.links if link.watch.lost()), None)
        elif now - self._lost_link[0] >= _VERDICT_SECONDS:
            rank = self._membership.roster.rank
            raise PeerLostError(f"rank {rank} lost its connection to {self._lost_link[1].description}")

    def _report_stalls(self, now: float) -> None:
        """Tells the scheduler, which can see who is missing. A job that is moving reports only long waits."""
        moving = self.pipeline.completed != self._completed_at_last_tick
        self._completed_at_last_tick = self.pipeline.completed
        stalls = []
        for operation in self.pipeline.under_way():
            seconds, limit = now - operation.submitted_at, operation.timeout or self._config.timeout
            if seconds >= (min(_LONG_WAIT_SECONDS, limit / 2) if moving else _TICK_SECONDS):
                name, *_, ranks, label = operation.tensor
                servers = self._courier.exchange.awaited_servers(name) if self._courier else ()
                stalls.append(Stall(name, operation.round, label, ranks, seconds, float(limit), servers))
        if stalls:
            stalls.sort(key=lambda stall: stall.limit - stall.seconds)
            self._control.send(Waiting(tuple(stalls[:_MAX_STALLS_REPORTED])))
