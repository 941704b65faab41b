"""Decides whose turn it is, for optimizers that do not wait for every worker."""

from collections import Counter
from collections.abc import Iterable

from psrt.errors import PeerTimeoutError, ProtocolError
from psrt.log import listing
from psrt.protocol.messages import Message, Notice
from psrt.protocol.pace_messages import (
    BLOCKED,
    FINISHED,
    WORKING,
    Activity,
    CaughtUp,
    Closed,
    Hurry,
    Opened,
    Overdue,
    Ready,
    TurnRequest,
)
from psrt.scheduler.lateness import WARN_SECONDS

MAX_QUORUMS = 4096

Replies = list[tuple[int, Message]]


class _Quorum:
    def __init__(self, name: str, members: set[int], left: set[int]) -> None:
        """The sets are shared with the owner. A rank that has left takes part in rounds, but applies none."""
        self._name, self._members, self._left = name, members, left
        self._rounds = 0
        self._ready: dict[int, Ready] = {}
        self._past_deadline = False
        self._activity: dict[int, str] = {}
        self._applied: Counter[int] = Counter()
        self._contributions: Counter[int] = Counter()
        self._hurried: set[int] = set()
        self._last_progress: dict[int, tuple[int, float]] = {}  # by finished rank: the rounds, and its wait by then

    def handle(self, rank: int, message: TurnRequest) -> Replies:
        if isinstance(message, Ready):
            self._ready[rank], self._activity[rank] = message, WORKING
        elif isinstance(message, Activity):
            if message.activity not in (WORKING, BLOCKED, FINISHED):
                raise ProtocolError(f"rank {rank} reported an unknown activity")
            self._activity[rank], self._last_progress[rank] = message.activity, (self._rounds, 0.0)
        elif isinstance(message, CaughtUp):
            self._applied[rank] = max(self._applied[rank], message.rounds)
            self._hurried.discard(rank)
        elif rank in self._ready:
            self._past_deadline |= message.past_deadline
            return self.decide() or self._complain(rank, message, self._awaited() or self._too_stale())
        elif self._activity.get(rank) == FINISHED:  # the others may train on for any length of time
            if self._last_progress[rank][0] != self._rounds:
                self._last_progress[rank] = self._rounds, message.seconds
            stalled = message._replace(seconds=message.seconds - self._last_progress[rank][1])
            late = [r for r in self._running() if r not in self._ready and self._activity.get(r) != FINISHED]
            return self._complain(rank, stalled, late) if late else []
        return self.decide()

    def _running(self) -> list[int]:
        return sorted(self._members - self._left)

    def _awaited(self) -> list[int]:
        """Those who may yet make up the quorum. One that is blocked elsewhere may be waiting for the ready ones."""
        if self._past_deadline or len(self._ready) >= next(iter(self._ready.values())).needed:
            return []
        return [r for r in self._running() if r not in self._ready and self._activity.get(r, WORKING) == WORKING]

    def _too_stale(self) -> list[int]:
        rule = next(iter(self._ready.values()))
        return [
            rank
            for rank in self._running()
            if rank not in self._ready
            and self._rounds - self._applied[rank] >= rule.staleness
            and (rule.shared or self._activity.get(rank) != FINISHED)
        ]

    def decide(self) -> Replies:
        self._ready = {rank: ready for rank, ready in self._ready.items() if rank in self._members - self._left}
        if not self._ready:
            return self._close_if_finished()
        if self._awaited():
            return []
        if stale := self._too_stale():
            unhurried = [rank for rank in stale if rank not in self._hurried]
            self._hurried.update(unhurried)
            return [(rank, Hurry(self._name, self._rounds)) for rank in unhurried]
        return self._open()

    def _open(self) -> Replies:
        contributors = tuple(sorted(self._ready))
        # Whoever has stepped most often is furthest along a learning-rate schedule.
        leader = self._ready[max(contributors, key=self._contributions.__getitem__)]
        self._rounds += 1 if leader.shared else len(contributors)
        self._ready, self._past_deadline = {}, False
        self._contributions.update(contributors)
        self._hurried.difference_update(contributors)
        for rank in contributors:  # its step() applies every round before it returns
            self._applied[rank] = self._rounds
        opened = Opened(self._name, contributors, leader.settings)
        return [(rank, opened) for rank in (sorted(self._members) if leader.shared else contributors)]

    def _close_if_finished(self) -> Replies:
        running = self._running()
        if not running or any(self._activity.get(rank) != FINISHED for rank in running):
            return []
        self._activity, self._hurried, self._past_deadline = {}, set(), False
        self._applied = Counter(dict.fromkeys(running, self._rounds))
        return [(rank, Closed(self._name)) for rank in running]

    def _complain(self, rank: int, message: Overdue, ranks: list[int]) -> Replies:
        late = listing("rank", ranks)
        text = f"rank {rank} has waited {message.seconds:.0f} s for {late} to call step() or finish() of {self._name}"
        if message.seconds >= message.limit:
            raise PeerTimeoutError(f"{text}; the timeout is {message.limit:g} s")
        return [(rank, Notice(text))] if message.seconds >= WARN_SECONDS else []


class Quorums:
    """Each method returns the messages for each rank."""

    def __init__(self, ranks: Iterable[int]) -> None:
        self._members, self._left = set(ranks), set[int]()
        self._quorums: dict[str, _Quorum] = {}

    def covers(self, tensor: str) -> bool:
        """Whether engines exchange this tensor without their programs."""
        return tensor.partition("/")[0] in self._quorums

    def handle(self, rank: int, message: TurnRequest) -> Replies:
        if message.name not in self._quorums:
            if len(self._quorums) >= MAX_QUORUMS:
                raise ProtocolError(f"more than {MAX_QUORUMS} optimizers have a pace")
            self._quorums[message.name] = _Quorum(message.name, self._members, self._left)
        return self._quorums[message.name].handle(rank, message)

    def leave(self, rank: int) -> Replies:
        self._left.add(rank)
        return self._decide()

    def lose(self, ranks: Iterable[int]) -> Replies:
        self._members.difference_update(ranks)
        return self._decide()

    def _decide(self) -> Replies:
        return [reply for quorum in self._quorums.values() for reply in quorum.decide()]
