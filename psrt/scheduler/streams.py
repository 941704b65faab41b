"""Keeps the rounds of local steps moving: quorums, workers that rest, and workers that wait for each other."""

from collections import Counter
from collections.abc import Iterable

from psrt.errors import PeerTimeoutError, ProtocolError
from psrt.log import listing
from psrt.protocol.messages import Notice
from psrt.protocol.pace_messages import (
    BLOCKED,
    FINISHED,
    JOINING,
    PAUSED,
    WAITING,
    WORKING,
    Arriving,
    Called,
    Met,
    Offered,
    Standing,
    StreamRequest,
)
from psrt.scheduler.lateness import WARN_SECONDS
from psrt.scheduler.quorum import MAX_QUORUMS, Replies

_ACTIVITIES = WORKING, JOINING, BLOCKED, WAITING, PAUSED, FINISHED


class _Stream:
    """One run of one optimizer."""

    def __init__(self, name: str, run: int, members: set[int], left: set[int]) -> None:
        """The sets are shared with the owner."""
        self._name, self.run, self._members, self._left = name, run, members, left
        self._quorum = 0
        self._offered: Counter[int] = Counter()  # by island
        self._called: Counter[int] = Counter()  # by rank: the rounds that it has pushed, or has been told to
        self._activity: dict[int, str] = {}  # of those that are not working
        self._clocks: dict[int, int] = {}
        self._excused: set[int] = set()  # blocked on something that needs the others to go on
        self._knows_of_arrivals = self._is_over = False

    def handle(self, rank: int, message: StreamRequest) -> Replies:
        if isinstance(message, Offered):
            self._quorum = message.quorum
            self._offered[message.island] = max(self._offered[message.island], message.rounds)
            self._called[rank] = max(self._called[rank], message.rounds)
        elif message.activity not in _ACTIVITIES:
            raise ProtocolError(f"rank {rank} reported an unknown activity")
        elif message.seconds:
            return self._complain(rank, message) if rank in self._doing(PAUSED, FINISHED) else []
        else:
            self._activity[rank], self._clocks[rank] = message.activity, message.clock
            if message.activity != BLOCKED:
                self._excused.discard(rank)
        return self.decide()

    def _doing(self, *activities: str) -> list[int]:
        return [rank for rank in sorted(self._members - self._left) if self._activity.get(rank, WORKING) in activities]

    def decide(self) -> Replies:
        return self._break_deadlock() + self._call() + self._end_rests()

    def _call(self) -> Replies:
        offers = sorted(self._offered.values(), reverse=True)
        quorate = offers[self._quorum - 1] if 0 < self._quorum <= len(offers) else 0
        resting, calls = self._excused.union(self._doing(JOINING, PAUSED, FINISHED)), Replies()
        for rank in self._doing(*_ACTIVITIES):
            if (rounds := offers[0] if offers and rank in resting else quorate) > self._called[rank]:
                self._called[rank] = rounds
                calls.append((rank, Called(self._name, self.run, rounds, late=rank not in resting)))
        return calls

    def _break_deadlock(self) -> Replies:
        """Some wait for a round, and the rest in a collective that those have yet to reach."""
        blocked, waiting = self._doing(BLOCKED), self._doing(WAITING, PAUSED)
        if not (blocked and waiting) or self._doing(WORKING, JOINING):
            return []
        clock, rounds = max(self._clocks[rank] for rank in waiting), max(self._offered.values(), default=0)
        replies = self._resume(self._doing(PAUSED), together=False)
        self._activity.update(dict.fromkeys(waiting, WORKING))
        self._excused.update(blocked)
        return replies + [(rank, Called(self._name, self.run, rounds, False, clock)) for rank in blocked]

    def _end_rests(self) -> Replies:
        paused, finished, running = self._doing(PAUSED), self._doing(FINISHED), self._doing(*_ACTIVITIES)
        if paused and (finished or self._doing(JOINING) or self._left & self._members):
            return self._resume(paused, together=False)
        if running and running in (paused, finished):
            self._knows_of_arrivals, self._is_over = False, bool(finished)
            return self._resume(running, together=True)
        return []

    def _resume(self, ranks: list[int], together: bool) -> Replies:
        self._activity.update(dict.fromkeys(ranks, WORKING))
        return [(rank, Met(self._name, together, not self._left & self._members)) for rank in ranks]

    def tell_of_arrivals(self) -> Replies:
        if self._knows_of_arrivals or self._is_over:
            return []
        self._knows_of_arrivals = True
        return [(rank, Arriving(self._name)) for rank in self._doing(*_ACTIVITIES)]

    def _complain(self, rank: int, message: Standing) -> Replies:
        late = listing("rank", self._doing(WORKING, JOINING, BLOCKED, WAITING))
        text = f"rank {rank} has waited {message.seconds:.0f} s for {late} to call step() or finish() of {self._name}"
        if message.seconds >= message.limit:
            raise PeerTimeoutError(f"{text}; the timeout is {message.limit:g} s")
        return [(rank, Notice(text))] if message.seconds >= WARN_SECONDS else []


class Streams:
    """Each method returns the messages for each rank."""

    def __init__(self, ranks: Iterable[int]) -> None:
        self._members, self._left = set(ranks), set[int]()
        self._streams: dict[str, _Stream] = {}

    def handle(self, rank: int, message: StreamRequest) -> Replies:
        stream = self._streams.get(message.name)
        if stream is None and len(self._streams) >= MAX_QUORUMS:
            raise ProtocolError(f"more than {MAX_QUORUMS} optimizers have a pace")
        if stream is None or stream.run < message.run:
            stream = self._streams[message.name] = _Stream(message.name, message.run, self._members, self._left)
        return stream.handle(rank, message) if stream.run == message.run else []

    def leave(self, rank: int) -> Replies:
        self._left.add(rank)
        return self._decide()

    def lose(self, ranks: Iterable[int]) -> Replies:
        self._members.difference_update(ranks)
        return self._decide()

    def tell_of_arrivals(self) -> Replies:
        return [reply for stream in self._streams.values() for reply in stream.tell_of_arrivals()]

    def _decide(self) -> Replies:
        return [reply for stream in self._streams.values() for reply in stream.decide()]
