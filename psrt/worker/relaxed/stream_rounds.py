"""The rounds of local steps. Every engine pushes every round once: its worker's change, or zeros when it is called."""

import collections
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

from psrt.protocol.pace_messages import (
    BLOCKED,
    JOINING,
    WAITING,
    WORKING,
    Arriving,
    Called,
    Met,
    Offered,
    Standing,
    TurnAnswer,
)
from psrt.worker.operation import Request
from psrt.worker.relaxed.pacing import PATIENCE_SECONDS, REMINDER_SECONDS, PaceClient
from psrt.worker.relaxed.schedule import Schedule

if TYPE_CHECKING:
    from psrt.worker.engine import Engine

_STUCK_SECONDS = 1.0  # of waiting, with nothing arriving
_PERIODS_LOGGED = 8  # a worker that has applied none of these holds the others up

Payload = TypeVar("Payload")


class Sender(Protocol[Payload]):
    """Any thread may call these."""

    def zeros(self, fragment: int) -> Payload: ...

    def push(self, number: int, payload: Payload) -> Sequence[Request]: ...


class Round(Generic[Payload]):
    def __init__(self, number: int, payload: Payload, requests: Sequence[Request]) -> None:
        self.number, self.payload, self.requests = number, payload, requests

    @property
    def done(self) -> bool:
        return all(request.done for request in self.requests)


class StreamRounds(PaceClient, Generic[Payload]):
    def __init__(self, engine: "Engine", name: str, wrapper: str, make_room: Callable[[], None]) -> None:
        """`make_room` is a method that takes finished rounds off the log. The engine does not keep its owner alive."""
        self._make_room = weakref.WeakMethod(make_room)
        self.schedule, self.grace, self.quorum, self.island = Schedule(1), 0.0, 0, 0
        self.sender: Sender[Payload] | None = None  # between runs, none
        self.run = self.pushed = self.clock = 0
        self.log: collections.deque[Round[Payload]] = collections.deque()
        self.spares: dict[int, Payload] = {}  # by fragment: what to push if called before the next step
        self.spares_pushed: list[Payload] = []
        self.activity, self.has_arrivals = WORKING, False
        self._called = Called(name, 0, 0, late=False)
        self._deadlines: collections.deque[tuple[int, float]] = collections.deque()  # rounds, and their grace's end
        self._met: Met | None = None
        self._holds, self._resting_as = 0, WORKING
        self._stuck_since, self._received, self._said_stuck = 0.0, 0, False
        super().__init__(engine, name, wrapper)

    @property
    def called(self) -> Called:
        """The furthest that this run's calls have gone."""
        return self._called if self._called.run == self.run else Called(self.name, self.run, 0, late=False)

    def on_answer(self, message: TurnAnswer) -> None:
        with self.changed:
            if isinstance(message, Called):
                if message.run != self._called.run:
                    self._called = message
                    self._deadlines.clear()
                rounds, clock = max(message.rounds, self._called.rounds), max(message.clock, self._called.clock)
                self._called = message._replace(rounds=rounds, clock=clock)
                if not message.late:
                    self._deadlines.clear()
                self._deadlines.append((rounds, time.monotonic() + self.grace * message.late))
                self._answer_calls()
            elif isinstance(message, Met):
                self._met, self.has_arrivals = message, self.has_arrivals and not message.together
            elif isinstance(message, Arriving):
                self.has_arrivals = True
            self.changed.notify_all()

    def on_regrouped(self) -> None:
        self.has_arrivals = False

    def on_alarm(self) -> None:
        with self.changed:
            self._answer_calls()

    def _answer_calls(self) -> None:
        self.alarm = math.inf
        if self._holds or not self.sender or self.engine.pacing.leaving or self.engine.failed:
            return
        while self._deadlines and self._called.run <= self.run:
            (rounds, deadline), fragment = self._deadlines[0], self.schedule.fragment(self.pushed)
            if self.pushed >= rounds or self._called.run < self.run:
                self._deadlines.popleft()
            elif len(self.log) >= _PERIODS_LOGGED * self.schedule.fragments:
                return
            elif fragment in self.spares:
                self.spares_pushed.append(self.spares.pop(fragment))
                self._push(self.spares_pushed[-1])
            elif deadline > time.monotonic():
                self.alarm = deadline
                return
            else:
                self._push(self.sender.zeros(fragment))

    def _push(self, payload: Payload) -> None:
        assert self.sender is not None
        self.log.append(Round(self.pushed, payload, self.sender.push(self.pushed, payload)))
        self.pushed += 1

    @contextmanager
    def held(self) -> Iterator[None]:
        """Calls wait meanwhile, so the training thread has the rounds to itself."""
        with self.changed:
            self._holds, self.spares, self.thread = self._holds + 1, {}, None
        try:
            yield
        finally:
            with self.changed:
                self._holds -= 1
                self.thread = None if self._holds or not self.sender else threading.current_thread()
                self._answer_calls()

    def offer(self, payload: Payload) -> None:
        """Pushes the next round, while calls are held."""
        self._push(payload)
        self.engine.tell_scheduler(Offered(self.name, self.run, self.pushed, self.island, self.quorum))

    def report(self, activity: str, seconds: float = 0.0) -> None:
        self.engine.tell_scheduler(
            Standing(self.name, self.run, activity, self.clock, seconds, self.engine.config.timeout)
        )

    def set_joining(self, joining: bool) -> None:
        """No round waits for a worker that is joining."""
        self.activity = JOINING if joining else WORKING
        self.report(self.activity)

    def await_round(self, awaited: Round[Payload]) -> None:
        started = time.monotonic()
        self.set_blocked(True)

        def over(patience: float) -> bool:
            if all(request.wait(patience) for request in awaited.requests):
                return True
            self._notice_if_stuck(WAITING)
            return False

        self.engine.pacing.wait(over)
        self.set_blocked(False)
        self.engine.count_wait(time.monotonic() - started)

    def set_blocked(self, blocked: bool) -> None:
        if self._said_stuck and not blocked:
            self.report(self.activity)
        self._stuck_since, self._received, self._said_stuck = time.monotonic(), -1, False

    def _notice_if_stuck(self, activity: str) -> None:
        now, received = time.monotonic(), self.engine.stats.bytes_received
        if received != self._received:
            self._stuck_since, self._received = now, received
        elif now - self._stuck_since >= _STUCK_SECONDS:
            self._stuck_since, self._said_stuck = now, True
            self.report(activity)

    def attend(self) -> None:
        self._keep_log_short()
        self._notice_if_stuck(BLOCKED)

    def _log_is_long(self) -> bool:
        return 2 * len(self.log) >= _PERIODS_LOGGED * self.schedule.fragments

    def _keep_log_short(self) -> None:
        if self._log_is_long() and (make_room := self._make_room()):
            with self.held():
                make_room()

    @property
    def all_finished(self) -> bool:
        return self._met is not None and self._met.whole

    def begin_rest(self, activity: str) -> None:
        """A worker that has paused or finished follows the others' rounds."""
        self._met = None if self.engine.has_scheduler else Met(self.name, together=True)
        self._resting_as = activity
        self.report(activity)

    def end_rest(self) -> bool:
        """Call it while calls are held. True if all ranks rested alike, so that the log holds the last round."""
        limit, since, pushed, reminder = self.engine.config.timeout, time.monotonic(), self.pushed, 0.0

        def has_ended() -> bool:
            return self._met is not None and not (self._met.together and self.pushed < self.called.rounds)

        def over(patience: float) -> bool:
            nonlocal since, pushed, reminder
            if self.happens(has_ended, patience):
                return True
            self._keep_log_short()
            if pushed != self.pushed:  # the others may train on for any length of time
                since, pushed, reminder = time.monotonic(), self.pushed, 0.0
            elif (seconds := time.monotonic() - since) >= min(reminder + REMINDER_SECONDS, max(limit, reminder + 1)):
                reminder = seconds
                self.report(self._resting_as, seconds)
            return False

        started = since
        with self._answering():
            # One long wait, so that this rank's other optimizers know that it is blocked.
            self.engine.pacing.wait(lambda patience: over(min(patience, PATIENCE_SECONDS)))
        self.engine.count_wait(time.monotonic() - started)
        assert self._met is not None
        return self._met.together

    @contextmanager
    def _answering(self) -> Iterator[None]:
        with self.changed:
            holds, self._holds = self._holds, 0
            self._answer_calls()
        try:
            yield
        finally:
            with self.changed:
                self._holds, self.thread = holds, None
