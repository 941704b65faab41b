"""A worker's side of first-k and asynchronous training: asking for turns, and holding nobody up while it waits."""

import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from psrt.errors import PeerTimeoutError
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
    TurnAnswer,
)
from psrt.worker.relaxed.pacing import REMINDER_SECONDS, PaceClient

if TYPE_CHECKING:
    from psrt.worker.engine import Engine


class QuorumClient(PaceClient):
    lingers = True

    def __init__(self, engine: "Engine", name: str, catch_up: Callable[[], None]) -> None:
        """`catch_up` is a method that brings the model up to date. The engine does not keep its owner alive."""
        self._catch_up_method = weakref.WeakMethod(catch_up)
        self._has_turn = self._closed = False
        self._hurried_to = self._reported = 0
        super().__init__(engine, name, name)

    def on_answer(self, message: TurnAnswer) -> None:
        with self.changed:
            if isinstance(message, Opened):
                self.on_opened(message)
                if self.engine.rank in message.contributors:
                    self._has_turn, self._hurried_to = True, 0
            elif isinstance(message, Hurry):
                self._hurried_to = message.rounds
            elif isinstance(message, Closed):
                self._closed, self._hurried_to = True, 0
            self.changed.notify_all()

    def on_opened(self, message: Opened) -> None:
        pass

    def on_regrouped(self) -> None:
        self._hurried_to = self._reported = 0  # the scheduler counts afresh

    def take(self, request: Ready, deadline: float | None) -> None:
        """Returns once a round has opened for this rank."""
        self._has_turn = False
        self.engine.tell_scheduler(request)
        waited, limit = 0.0, self.engine.config.timeout
        while True:
            alarm = min(waited + REMINDER_SECONDS, limit if waited < limit else waited + 1)
            if deadline is not None and waited < deadline:
                alarm = min(alarm, deadline)
            if self.wait(lambda: self._has_turn, alarm - waited):
                return
            waited = alarm
            self.engine.tell_scheduler(Overdue(self.name, waited, limit, deadline is not None and waited >= deadline))

    def finish(self) -> None:
        """Returns once every rank has finished, with the model up to date."""
        self._closed, self.thread = False, None
        self.engine.tell_scheduler(Activity(self.name, FINISHED))
        started, limit = time.monotonic(), self.engine.config.timeout
        while not self._closed:
            if not self.wait(lambda: self._closed or self._hurried_to > self._reported, min(REMINDER_SECONDS, limit)):
                self.engine.tell_scheduler(Overdue(self.name, time.monotonic() - started, limit, False))
            elif self._hurried_to > self._reported:
                self._make_way()
        self._catch_up()

    def set_blocked(self, blocked: bool) -> None:
        self.engine.tell_scheduler(Activity(self.name, BLOCKED if blocked else WORKING))

    def attend(self) -> None:
        if self._hurried_to > self._reported:
            with self.in_use():
                self._make_way()

    def _catch_up(self) -> None:
        if catch_up := self._catch_up_method():
            catch_up()

    def _make_way(self) -> None:
        rounds = self._hurried_to
        self._catch_up()
        self._reported = rounds
        self.engine.tell_scheduler(CaughtUp(self.name, rounds))

    def timed_out(self, awaited: str) -> PeerTimeoutError:
        limit = self.engine.config.timeout
        return PeerTimeoutError(f"rank {self.engine.rank} has waited {limit:g} s (PSRT_TIMEOUT) for {awaited}")
