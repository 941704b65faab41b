"""Gives `Rounds` its clock, its lock and its engine."""

import collections
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, Protocol, TypeVar

from psrt.protocol.pace_messages import BLOCKED, WAITING, PaceAnswer, Resumed, Weights
from psrt.sync.rounds import Quorum, Rounds
from psrt.worker.engine import Engine
from psrt.worker.pacing import PATIENCE_SECONDS

_STEP_SECONDS = 3.0  # from the end of backward to the optimizer's step, after which the script may have skipped it


class Round(Protocol):
    @property
    def is_sent(self) -> bool: ...

    def wait(self, seconds: float) -> bool: ...


Payload = TypeVar("Payload", bound=Round)


class Owner(Protocol[Payload]):
    """Any thread may call these, but `catch_up`."""

    def zeros(self, fragment: int) -> Payload: ...

    def push(self, number: int, payload: Payload, when_done: Callable[[], None]) -> None: ...

    def make_room(self) -> None:
        """Takes finished rounds off the log, if that leaves the model alone."""

    def catch_up(self) -> None:
        """While the script is blocked, or after it was for long."""


class RoundDriver(Generic[Payload]):
    def __init__(self, engine: Engine, name: str, wrapper: str, quorum: Quorum, owner: Owner[Payload]) -> None:
        """The engine does not keep the owner alive."""
        self.engine, self.name, self.wrapper, self._owner = engine, name, wrapper, weakref.ref(owner)
        self.rounds = Rounds(name, quorum, engine.config.timeout)
        self.log: collections.deque[Payload] = collections.deque()  # the rounds that have yet to be applied
        self.spares: dict[int, Payload] = {}  # by fragment: what to push if called before the next step
        self.thread: threading.Thread | None = None
        self.is_running = self._has_news = False
        self._step_due = math.inf
        self._changed, self._holds = threading.Condition(), 0
        engine.pacing.add(self)

    @property
    def lingers(self) -> bool:
        return self.is_running and bool(self.rounds.quorum.backlog)

    @property
    def has_unsent(self) -> bool:
        return not all(payload.is_sent for payload in list(self.log))

    @property
    def alarm(self) -> float:
        return 0.0 if self._has_news else min(self.rounds.alarm, self._step_due)

    def on_time(self) -> None:
        with self.updating() as rounds:
            self._has_news = False
            rounds.on_time(now := time.monotonic())
            if now >= self._step_due:
                self._step_due = now + _STEP_SECONDS / 2
                rounds.on_waiting(BLOCKED, 0, now)

    def expect_step(self, is_expected: bool) -> None:
        """A script that skips it may be waiting in a collective of torch's, for ranks that wait for its round."""
        if is_expected or self._step_due < math.inf:
            with self.updating() as rounds:
                self._step_due = time.monotonic() + _STEP_SECONDS if is_expected else math.inf
                rounds.on_wait_over()

    def on_answer(self, message: PaceAnswer) -> None:
        with self.updating() as rounds:
            rounds.hear(message, time.monotonic())

    def on_weights(self, message: Weights, payload: memoryview) -> None:
        pass

    def on_epoch(self, is_regrouped: bool) -> None:
        self.rounds.is_summoned &= not is_regrouped

    @contextmanager
    def updating(self) -> Iterator[Rounds]:
        with self._changed:
            yield self.rounds
            self._answer_calls()
            messages, self.rounds.outbox = self.rounds.outbox, []
            for message in () if self.engine.failed else messages:
                self.engine.tell_scheduler(message)
            self._changed.notify_all()

    def _answer_calls(self) -> None:
        rounds, owner, is_leaving = self.rounds, self._owner(), self.engine.pacing.leaving
        if self._holds or not (self.is_running and owner) or self.engine.failed or (is_leaving and not self.lingers):
            return
        while rounds.is_called(time.monotonic(), (fragment := rounds.schedule.fragment(rounds.pushed)) in self.spares):
            if len(self.log) >= rounds.backlog and is_leaving and self.log[0].wait(0):
                self.log.popleft()
            elif len(self.log) >= rounds.backlog:
                owner.make_room()
            if len(self.log) >= rounds.backlog:
                return
            self._push(self.spares.pop(fragment, None) or owner.zeros(fragment))

    def _push(self, payload: Payload) -> None:
        owner = self._owner()
        assert owner is not None
        owner.push(self.rounds.pushed, payload, lambda: setattr(self, "_has_news", True))
        self.log.append(payload)
        self.rounds.pushed += 1

    @contextmanager
    def held(self) -> Iterator[None]:
        """Calls wait meanwhile, so the training thread has the rounds to itself."""
        thread = self.thread
        with self.updating():
            self._holds, self.spares, self.thread = self._holds + 1, {}, None
        try:
            yield
        finally:
            with self.updating():
                self._holds -= 1
                self.thread = (thread or threading.current_thread()) if self.is_running and not self._holds else None

    def offer(self, payload: Payload) -> None:
        """Pushes the next round, while calls are held."""
        with self.updating() as rounds:
            self._push(payload)
            rounds.offered(time.monotonic())

    def wait(self, over: Callable[[float], bool]) -> None:
        """Raises if the job fails."""

        def is_over(seconds: float) -> bool:
            if not (has_ended := over(seconds)) and self.engine.failed:
                self.engine.submit([])  # raises the cause
            return has_ended

        started = time.monotonic()
        self.engine.pacing.wait(is_over)
        self.engine.count_wait(time.monotonic() - started)

    def happens(self, condition: Callable[[], Any], seconds: float) -> bool:
        with self._changed:
            return bool(self._changed.wait_for(condition, seconds))

    def await_round(self, awaited: Payload) -> None:
        if not awaited.wait(0):
            self.wait(lambda seconds: awaited.wait(seconds) or self._note_waiting(WAITING))
            with self.updating() as rounds:
                rounds.on_wait_over()

    def _note_waiting(self, activity: int) -> bool:
        with self.updating() as rounds:
            rounds.on_waiting(activity, self.engine.stats.bytes_received, time.monotonic())
        return False

    def _catch_up(self) -> None:
        if owner := self._owner():
            with self.held():
                owner.catch_up()

    def while_blocked(self) -> None:
        if self.rounds.quorum.backlog and len(self.log) >= self.rounds.backlog:
            self._catch_up()
        self._note_waiting(BLOCKED)

    def after_blocked(self) -> None:
        with self.updating() as rounds:
            was_long = rounds.on_wait_over()
        if was_long:
            self._catch_up()

    def begin_rest(self, activity: int) -> None:
        with self.updating() as rounds:
            rounds.rest(activity, time.monotonic())
            if not self.engine.has_scheduler:
                rounds.hear(Resumed(self.name, together=True), 0.0)

    def end_rest(self) -> Resumed:
        """Call it while calls are held. If all ranks rested together, the log then holds the last round."""

        def is_over(seconds: float) -> bool:
            self.while_blocked()
            return self.happens(lambda: self.rounds.is_over, min(seconds, PATIENCE_SECONDS))

        with self.updating():
            holds, self._holds = self._holds, 0
        try:
            self.wait(is_over)
        finally:
            with self._changed:
                self._holds, self.thread = holds, None
        return self.rounds.end_rest()
