"""The scheduler's half of rounds: quorums, turns, workers that rest, and workers that wait for each other."""

from collections import Counter
from collections.abc import Iterable

from psrt.errors import PeerTimeoutError, ProtocolError
from psrt.log import listing
from psrt.protocol.messages import Message, Notice
from psrt.protocol.pace_messages import (
    ACTIVITIES,
    BLOCKED,
    FINISHED,
    JOINING,
    REGROUPING,
    SURVEYING,
    WAITING,
    WORKING,
    Called,
    Offered,
    Overdue,
    PaceRequest,
    Resumed,
    Summoned,
    TurnWanted,
)  # fmt: skip

WARN_SECONDS = 60.0
_MOST_PACES = 4096
_PAUSED = SURVEYING, REGROUPING

Replies = list[tuple[int, Message]]


class _Run:
    def __init__(self, name: str, number: int, members: set[int], left: set[int]) -> None:
        """The sets are shared with the owner."""
        self._name, self.number, self._members, self._left = name, number, members, left
        self._offered: Counter[int] = Counter()  # by island
        self._called: Counter[int] = Counter()  # by rank: the rounds that it has pushed, or has been told to
        self._closed = self._turns = 0  # the rounds that have their quorum, and the turns that were granted
        self._wanted: dict[int, int] = {}  # by rank that awaits a turn: its bound on staleness
        self._seen: Counter[int] = Counter()  # by rank: the turns that its weights hold
        self._activity: dict[int, int] = {}
        self._clocks: dict[int, int] = {}
        self._excused: set[int] = set()  # blocked on something that needs the others to go on
        self._last_progress: dict[int, tuple[int, float]] = {}  # by waiting rank: the job's progress, and its wait then
        self._has_summoned = self._is_over = False

    def handle(self, rank: int, message: PaceRequest) -> Replies:
        if isinstance(message, Overdue):
            return self._complain(rank, message)
        self._last_progress[rank] = self._progress, 0.0
        if isinstance(message, Offered):
            self._offered[message.island] = max(self._offered[message.island], message.rounds)
            self._called[rank] = max(self._called[rank], message.rounds)
            if 0 < message.quorum <= len(offers := sorted(self._offered.values())):
                self._closed = max(self._closed, min(message.rounds, offers[-message.quorum]))
        elif isinstance(message, TurnWanted):
            self._wanted[rank] = message.staleness
        elif message.activity not in ACTIVITIES:
            raise ProtocolError(f"rank {rank} reported an unknown activity")
        else:
            if self._activity.get(rank) == BLOCKED:  # it fetches the weights before it goes on
                self._seen[rank] = self._turns
            self._activity[rank], self._clocks[rank] = message.activity, message.clock
            if message.activity != BLOCKED:
                self._excused.discard(rank)
        return self.decide()

    @property
    def _progress(self) -> int:
        return self._turns + max(self._offered.values(), default=0)

    def _doing(self, *activities: int) -> list[int]:
        return [rank for rank in sorted(self._members - self._left) if self._activity.get(rank, WORKING) in activities]

    def decide(self) -> Replies:
        replies = self._break_deadlock() + self._call() + self._grant_turns() + self._end_rests()
        return replies + (self.summon() if self._doing(REGROUPING) else [])

    def _call(self) -> Replies:
        furthest, calls = max(self._offered.values(), default=0), Replies()
        resting = self._excused.union(self._left, self._doing(JOINING, *_PAUSED, FINISHED))
        for rank in sorted(self._members):
            if (rounds := furthest if rank in resting else self._closed) > self._called[rank]:
                self._called[rank] = rounds
                calls.append((rank, Called(self._name, self.number, rounds, late=rank not in resting)))
        return calls

    def _too_stale(self) -> list[int]:
        bound = min(self._wanted.values(), default=0)
        others = (rank for rank in self._doing(WORKING) if rank not in self._wanted)
        return [rank for rank in others if self._turns - self._seen[rank] >= bound]

    def _grant_turns(self) -> Replies:
        if not self._wanted or self._too_stale():
            return []
        granted, self._wanted = [rank for rank in self._wanted if rank in self._members], {}
        self._turns += len(granted)
        for rank in granted:
            self._seen[rank] = self._turns
        return [(rank, Resumed(self._name, together=False)) for rank in granted]

    def _break_deadlock(self) -> Replies:
        """Some wait for a round, and the rest in a collective that those have yet to reach."""
        blocked, waiting = self._doing(BLOCKED), self._doing(WAITING, *_PAUSED)
        if not (blocked and waiting) or self._doing(WORKING, JOINING):
            return []
        clock, rounds = max(self._clocks[rank] for rank in waiting), max(self._offered.values(), default=0)
        replies = self._resume(self._doing(*_PAUSED), together=False)
        self._activity.update(dict.fromkeys(waiting, WORKING))
        self._excused.update(blocked)
        # The blocked must have the clock before the others end their collective.
        return [*((rank, Called(self._name, self.number, rounds, False, clock)) for rank in blocked), *replies]

    def _end_rests(self) -> Replies:
        surveying, regrouping, finished = map(self._doing, (*_PAUSED, FINISHED))
        if (surveying or regrouping) and (finished or self._doing(JOINING) or self._left & self._members):
            return self._resume(surveying + regrouping, together=False)
        if surveying and regrouping:  # a survey is due at a step that these have yet to take
            return self._resume(regrouping, together=False)
        if (running := self._doing(*ACTIVITIES)) and running in (surveying, regrouping, finished):
            self._has_summoned, self._is_over = self._has_summoned and not regrouping, bool(finished)
            return self._resume(running, together=True)
        return []

    def _resume(self, ranks: list[int], together: bool) -> Replies:
        self._activity.update(dict.fromkeys(ranks, WORKING))
        return [(rank, Resumed(self._name, together, not self._left & self._members)) for rank in ranks]

    def summon(self) -> Replies:
        if self._has_summoned or self._is_over:
            return []
        self._has_summoned = True
        return [(rank, Summoned(self._name)) for rank in self._doing(*ACTIVITIES)]

    def _complain(self, rank: int, message: Overdue) -> Replies:
        """The others may train on for any length of time, so only a wait without progress counts."""
        if rank not in self._wanted and rank not in self._doing(*_PAUSED, FINISHED):
            return []
        if self._last_progress[rank][0] != self._progress:
            self._last_progress[rank] = self._progress, message.seconds
        seconds = message.seconds - self._last_progress[rank][1]
        ranks = self._too_stale() if rank in self._wanted else self._doing(WORKING, JOINING, BLOCKED, WAITING)
        text = f"rank {rank} has waited {seconds:.0f} s for {listing('rank', ranks)} to call step() or finish()"
        if seconds >= message.limit:
            raise PeerTimeoutError(f"{text} of {self._name}; the timeout is {message.limit:g} s")
        return [(rank, Notice(f"{text} of {self._name}"))] if seconds >= WARN_SECONDS else []


class Quorums:
    """Each method returns the messages for each rank."""

    def __init__(self, ranks: Iterable[int]) -> None:
        self._members, self._left = set(ranks), set[int]()
        self._runs: dict[str, _Run] = {}

    def handle(self, rank: int, message: PaceRequest) -> Replies:
        run = self._runs.get(message.name)
        if run is None and len(self._runs) >= _MOST_PACES:
            raise ProtocolError(f"more than {_MOST_PACES} models and optimizers have a pace")
        if run is None or run.number < message.run:
            run = self._runs[message.name] = _Run(message.name, message.run, self._members, self._left)
        return run.handle(rank, message) if run.number == message.run else []

    def leave(self, rank: int) -> Replies:
        self._left.add(rank)
        return self._decide()

    def lose(self, ranks: Iterable[int]) -> Replies:
        self._members.difference_update(ranks)
        return self._decide()

    def summon(self) -> Replies:
        return [reply for run in self._runs.values() for reply in run.summon()]

    def _decide(self) -> Replies:
        return [reply for run in self._runs.values() for reply in run.decide()]
