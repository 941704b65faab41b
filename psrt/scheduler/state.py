"""The scheduler as a state machine: events and `now` in, actions out."""

from collections import Counter
from typing import NamedTuple

from psrt.errors import PeerLostError, ProtocolError, PsrtError, SetupError
from psrt.net import wire
from psrt.net.control import FIRST_REMINDER_SECONDS, REMINDER_SECONDS, start_timeout
from psrt.net.messages import (
    Abort,
    Barrier,
    Demands,
    Goodbye,
    Join,
    Leave,
    Message,
    Missing,
    Notice,
    Ping,
    Register,
    StateRequest,
    StoreRequest,
    Waiting,
)
from psrt.net.progress import Progress, Status, StatusRequest
from psrt.scheduler.board import Board
from psrt.scheduler.joining import Joining
from psrt.scheduler.lateness import Lateness
from psrt.scheduler.registration import Registrations, describe
from psrt.scheduler.store import Store

EPOCH = 0
# After a failed start, roles that are still importing torch should hear the reason, not wait for a timeout.
REFUSAL_SECONDS = 15.0


class MessageEvent(NamedTuple):
    peer: bytes
    message: Message


class PeerLostEvent(NamedTuple):
    peer: bytes


class TickEvent(NamedTuple):
    pass


class Send(NamedTuple):
    peer: bytes
    message: Message


class Warn(NamedTuple):
    text: str


class Exit(NamedTuple):
    error: PsrtError | None


Event = MessageEvent | PeerLostEvent | TickEvent
Action = Send | Warn | Exit


class SchedulerState:
    def __init__(self, job: str, machines: int, servers: int, start_seconds: float, now: float) -> None:
        self._job = job
        self._start_seconds = start_seconds
        self._deadline = now + start_seconds
        self._reminder = now + FIRST_REMINDER_SECONDS
        self._registrations = Registrations(machines, servers)
        self._members: dict[bytes, Register] = {}
        self._ranks: dict[bytes, int] = {}  # filled when the job starts
        self._workers: list[bytes] = []
        self._lateness, self._joining, self._store = Lateness(0), Joining(0), Store()
        self._at_barrier: dict[int, set[int]] = {}
        self._working: Counter[int] = Counter()  # by machine: ranks that have not said goodbye
        self._finished: set[bytes] = set()
        self._held_back: dict[int, bytes] = {}
        self._refusal: PsrtError | None = None
        self._refused = 0
        self._over = False
        self._board = Board(job, now)

    def status(self, now: float) -> Status:
        missing = "" if self._ranks else self._registrations.missing()
        return self._board.status(self._members, self._ranks, EPOCH, missing, now)

    def handle(self, event: Event, now: float) -> list[Action]:
        if self._over:
            return []
        if self._refusal:
            return self._keep_refusing(self._refusal, event, now)
        try:
            if isinstance(event, TickEvent):
                return self._tick(now)
            if isinstance(event, PeerLostEvent):
                return self._lose(event.peer)
            return self._receive(event.peer, event.message, now)
        except PsrtError as error:
            actions: list[Action] = [Send(peer, wire.abort_for(error)) for peer in self._members]
            if self._ranks or now >= self._deadline:
                return [*actions, *self._exit(error)]
            self._refusal, self._refused = error, len(self._members)
            self._deadline = min(self._deadline, now + REFUSAL_SECONDS)
            return [*actions, *self._keep_refusing(error, event, now)]

    def _exit(self, error: PsrtError | None) -> list[Action]:
        self._over = True
        return [Exit(error)]

    def _keep_refusing(self, error: PsrtError, event: Event, now: float) -> list[Action]:
        actions: list[Action] = []
        if isinstance(event, MessageEvent) and isinstance(event.message, Register):
            self._refused += 1
            actions.append(Send(event.peer, wire.abort_for(error)))
        if self._refused >= self._registrations.expected or now >= self._deadline:
            actions += self._exit(error)
        return actions

    def _tick(self, now: float) -> list[Action]:
        if self._ranks:
            return [Send(peer, Ping()) for peer in self._members]
        missing = self._registrations.missing()
        if now >= self._deadline:
            raise start_timeout(self._start_seconds, missing)
        actions: list[Action] = [Send(peer, Missing(missing)) for peer in self._members]
        if now >= self._reminder:
            self._reminder = now + REMINDER_SECONDS
            actions.append(Warn(f"waiting for {missing}"))
        return actions

    def _who(self, peer: bytes) -> str:
        return describe(self._members[peer], self._ranks.get(peer))

    def _lose(self, peer: bytes) -> list[Action]:
        if peer not in self._members:
            return []
        who = self._who(peer)
        del self._members[peer]
        raise PeerLostError(f"{who} died or became unreachable")

    def _receive(self, peer: bytes, message: Message, now: float) -> list[Action]:
        if isinstance(message, StatusRequest):
            return [Send(peer, self.status(now))]
        if peer not in self._members:
            return self._register(peer, message) if isinstance(message, Register) else []
        if isinstance(message, Progress):
            self._board.report(peer, message, now)
            return []
        if isinstance(message, Abort):
            raise wire.error_from(message)
        if self._ranks and self._members[peer].role != "server":
            rank = self._ranks[peer]
            if isinstance(message, Barrier):
                return self._arrive(rank, message)
            if isinstance(message, Waiting):
                warning = self._lateness.report(rank, message.stalls, now)
                return [Send(peer, Notice(warning))] if warning else []
            if isinstance(message, Leave):
                self._lateness.leave(rank, self._who(peer), message)
                return []
            if isinstance(message, StoreRequest):
                return [Send(*answer) for answer in self._store.handle(peer, message)]
            if isinstance(message, Join | Demands):
                joining = self._joining
                replies = joining.join(rank, message) if isinstance(message, Join) else joining.demand(message)
                return [Send(self._workers[member], reply) for member, reply in replies]
            if isinstance(message, Goodbye):
                return self._dismiss(peer, message.lingers)
            if isinstance(message, StateRequest) and 0 <= message.holder < len(self._workers):
                return [Send(self._workers[message.holder], message)]
        raise ProtocolError(f"{self._who(peer)} sent an unexpected {type(message).__name__} message")

    def _register(self, peer: bytes, member: Register) -> list[Action]:
        try:
            self._registrations.add(peer, member)
        except SetupError as error:
            if not self._ranks:
                raise
            return [Send(peer, wire.abort_for(error)), Warn(f"refused a latecomer: {error}")]
        self._members[peer] = member
        if self._registrations.arrived < self._registrations.expected:
            return []
        rosters = self._registrations.rosters(self._job, EPOCH)
        self._ranks = {peer: roster.rank for peer, roster in rosters.items()}
        self._workers = [peer for peer, member in self._members.items() if member.role != "server"]
        self._working.update(self._members[peer].machine for peer in self._workers)
        self._workers.sort(key=self._ranks.__getitem__)
        self._lateness, self._joining = Lateness(len(self._workers)), Joining(len(self._workers))
        return [Send(peer, roster) for peer, roster in rosters.items()]

    def _arrive(self, rank: int, barrier: Barrier) -> list[Action]:
        arrived = self._at_barrier.setdefault(barrier.round, set())
        arrived.add(rank)
        if len(self._at_barrier) > 1:
            raise ProtocolError(f"rank {rank} entered a barrier before the last one had opened")
        if len(arrived) < len(self._workers):
            return []
        self._at_barrier.clear()
        return [Send(peer, barrier) for peer in self._workers]

    def _dismiss(self, peer: bytes, lingers: bool) -> list[Action]:
        if peer in self._finished:
            return []
        self._finished.add(peer)
        member = self._members[peer]
        self._working[member.machine] -= not lingers
        leaving = [] if lingers else [peer]
        # Local rank 0 orders its machine's reductions, so it goes last.
        if member.local_rank == 0 and leaving:
            self._held_back[member.machine] = leaving.pop()
        if not self._working[member.machine]:
            leaving.append(self._held_back.pop(member.machine))
        for gone in leaving:
            del self._members[gone]
        actions: list[Action] = [Send(gone, Goodbye()) for gone in leaving]
        if len(self._finished) == len(self._workers):
            actions += [*(Send(server, Goodbye()) for server in self._members), *self._exit(None)]
        return actions
