"""A worker's half of rounds. Every worker pushes every round once: its own values, or zeros when it is called."""

import collections
import math
from typing import NamedTuple

from psrt.protocol.pace_messages import (
    FINISHED,
    JOINING,
    REGROUPING,
    WORKING,
    Called,
    Offered,
    Overdue,
    PaceAnswer,
    PaceRequest,
    Resumed,
    Standing,
    TurnWanted,
)  # fmt: skip
from psrt.sync.schedule import Schedule

_STUCK_SECONDS = 1.0  # of waiting, with nothing arriving
_REMINDER_SECONDS = 60.0


class Quorum(NamedTuple):
    size: int = 0  # 0 for all
    grace: float = 0.0  # that a late worker has once the quorum is ready
    deadline: float | None = None  # after which one worker is enough
    backlog: int = 0  # the rounds that a worker may have yet to apply; 0 for one of each fragment


class Rounds:
    """Its owner sends what appears in `outbox` to the scheduler, and calls `is_called` again by the time of `alarm`."""

    def __init__(self, name: str, quorum: Quorum, timeout: float) -> None:
        self.name, self.quorum, self._timeout = name, quorum, timeout
        self.schedule = Schedule(1)
        self.run = self.clock = self.pushed = self.island = 0
        self.outbox: list[PaceRequest] = []
        self.resumed: Resumed | None = None
        self.is_joining = self.is_summoned = self._said_stuck = False
        self._called = Called(name, 0, 0, late=False)
        self._calls: collections.deque[tuple[int, float]] = collections.deque()  # rounds, and the end of their grace
        self._grace_ends = self._deadline = self._reminder = math.inf
        self._resting_as, self._resting_since = WORKING, 0.0
        self._stuck_since, self._received = 0.0, -1

    @property
    def called(self) -> Called:
        """The furthest that this run's calls have gone."""
        return self._called if self._called.run == self.run else Called(self.name, self.run, 0, late=False)

    @property
    def backlog(self) -> int:
        return self.quorum.backlog or self.schedule.fragments

    @property
    def alarm(self) -> float:
        return min(self._grace_ends, self._deadline, self._reminder)

    def hear(self, message: PaceAnswer, now: float) -> None:
        if isinstance(message, Called):
            earlier = self._called if self._called.run == message.run else message
            if earlier is message or not message.late:
                self._calls.clear()
            self._called = message._replace(
                rounds=max(message.rounds, earlier.rounds), clock=max(message.clock, earlier.clock)
            )
            self._calls.append((self._called.rounds, now + self.quorum.grace * message.late))
        elif isinstance(message, Resumed):
            self.resumed, self._reminder = message, math.inf
            self.is_summoned &= not (message.together and self._resting_as in (REGROUPING, FINISHED))
        else:
            self.is_summoned = True

    def on_time(self, now: float) -> None:
        self._grace_ends = math.inf
        if now >= self._deadline:
            self._deadline = math.inf
            self.outbox.append(self._offer._replace(quorum=1))
        if now >= self._reminder:
            self._reminder = now + min(_REMINDER_SECONDS, self._timeout)
            self.outbox.append(Overdue(self.name, self.run, now - self._resting_since, self._timeout))

    def is_called(self, now: float, has_spare: bool) -> bool:
        """Whether the next round must be pushed in the worker's place. One that `has_spare` values needs no grace."""
        while self._calls and self._called.run <= self.run:
            rounds, grace_ends = self._calls[0]
            if self.pushed >= rounds or self._called.run < self.run:
                self._calls.popleft()
                continue
            self._grace_ends = math.inf if has_spare or grace_ends <= now else grace_ends
            return self._grace_ends == math.inf
        return False

    def offered(self, now: float) -> None:
        """The worker has pushed a round of its own accord."""
        self._offer = Offered(self.name, self.run, self.pushed, self.island, self.quorum.size)
        self._deadline = math.inf if self.quorum.deadline is None else now + self.quorum.deadline
        self.outbox.append(self._offer)

    def next_clock(self) -> int:
        """After a step. A worker that has been called for rounds is behind, and takes the job's."""
        return max(self.clock + 1, self.called.clock + 1, self.schedule.leaves_at(self.called.rounds - 1))

    def span(self, work: int) -> int:
        """How many of the job's steps the next round covers, as far as a worker with so many unsent ones can tell."""
        schedule, previous = self.schedule, self.pushed - self.schedule.fragments
        if previous < schedule.first_round:
            return work
        return min(work, min(self.clock, schedule.leaves_at(self.pushed)) - schedule.leaves_at(previous))

    def _report(self, activity: int) -> None:
        self.outbox.append(Standing(self.name, self.run, activity, self.clock))

    def set_joining(self, is_joining: bool) -> None:
        """No round waits for a worker that is joining."""
        self.is_joining = is_joining
        self._report(JOINING if is_joining else WORKING)

    def on_waiting(self, activity: int, received: int, now: float) -> None:
        """`received` counts bytes. The scheduler hears only of waits in which nothing arrives."""
        if received != self._received:
            self._stuck_since, self._received = now, received
        elif now - self._stuck_since >= _STUCK_SECONDS and self._resting_as == WORKING:
            self._stuck_since, self._said_stuck = now, True
            self._report(activity)

    def on_wait_over(self) -> bool:
        """Whether the scheduler had heard of it."""
        said_stuck, self._said_stuck, self._received = self._said_stuck, False, -1
        if said_stuck:
            self.set_joining(self.is_joining)
        return said_stuck

    def rest(self, activity: int, now: float) -> None:
        """Until the rest `is_over`, the worker follows the others' rounds."""
        self.resumed, self._resting_as, self._resting_since = None, activity, now
        self._reminder = now + min(_REMINDER_SECONDS, self._timeout)
        self._report(activity)

    def ask_for_turn(self, staleness: int, now: float) -> None:
        self.resumed, self._resting_since, self._reminder = None, now, now + min(_REMINDER_SECONDS, self._timeout)
        self.outbox.append(TurnWanted(self.name, self.run, staleness))

    @property
    def is_resting(self) -> bool:
        return self._resting_as != WORKING

    @property
    def is_over(self) -> bool:
        return self.resumed is not None and not (self.resumed.together and self.pushed < self.called.rounds)

    def end_rest(self) -> Resumed:
        assert self.resumed is not None
        self._resting_as = WORKING
        return self.resumed
