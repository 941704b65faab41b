"""A worker's side of training out of lockstep: asking for turns, and not holding the others up while it waits."""

import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from psrt.errors import PeerTimeoutError
from psrt.protocol.messages import Roster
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
    Weights,
)
from psrt.worker.operation import Operation
from psrt.worker.relaxed.weight_copy import Outgoing

if TYPE_CHECKING:
    from psrt.worker.engine import Engine

_PATIENCE_SECONDS = 0.02  # a wait that is over sooner is not worth two messages
_FAILURE_CHECK_SECONDS = 0.25
_REMINDER_SECONDS = 60.0


class QuorumClient:
    """One optimizer's. The `on_` methods run on the engine's thread, and the rest on the one that trains."""

    def __init__(self, engine: "Engine", name: str, catch_up: Callable[[], None]) -> None:
        """`catch_up` is a method that brings the model up to date. The engine does not keep its owner alive."""
        self.engine, self.name, self._catch_up_method = engine, name, weakref.WeakMethod(catch_up)
        self.changed = threading.Condition()
        self.thread: threading.Thread | None = None  # the one that trains, between its calls
        self._has_turn = self._closed = False
        self._hurried_to = self._reported = 0
        engine.pacing.add(self)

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

    def on_weights(self, message: Weights, payload: memoryview) -> None:
        pass

    def on_epoch(self) -> None:
        pass

    def on_regrouped(self) -> None:
        self._hurried_to = self._reported = 0  # the scheduler counts afresh

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self.thread = None
        try:
            yield
        finally:
            self.thread = threading.current_thread()

    def wait(self, condition: Callable[[], Any], seconds: float) -> bool:
        """False if `seconds` passed first. Raises if the job fails."""
        started = time.monotonic()

        def over(patience: float) -> bool:
            if self.engine.failed:
                self.engine.submit([])  # raises the cause
            remaining = started + seconds - time.monotonic()
            with self.changed:
                return bool(self.changed.wait_for(condition, min(patience, remaining))) or remaining <= patience

        self.engine.pacing.wait(over)
        self.engine.meter.wait_seconds += time.monotonic() - started
        return bool(condition())

    def take(self, request: Ready, deadline: float | None) -> None:
        """Returns once a round has opened for this rank."""
        self._has_turn = False
        self.engine.tell_scheduler(request)
        waited, limit = 0.0, self.engine.config.timeout
        while True:
            alarm = min(waited + _REMINDER_SECONDS, limit if waited < limit else waited + 1)
            if deadline is not None and waited < deadline:
                alarm = min(alarm, deadline)
            if self.wait(lambda: self._has_turn, alarm - waited):
                return
            waited = alarm
            self.engine.tell_scheduler(Overdue(self.name, waited, limit, deadline is not None and waited >= deadline))

    def finish(self) -> None:
        """Returns once every rank has finished, with the model up to date."""
        self._closed, self.thread = False, None
        self.report(FINISHED)
        started, limit = time.monotonic(), self.engine.config.timeout
        while not self._closed:
            if not self.wait(lambda: self._closed or self._hurried_to > self._reported, min(_REMINDER_SECONDS, limit)):
                self.engine.tell_scheduler(Overdue(self.name, time.monotonic() - started, limit, False))
            elif self._hurried_to > self._reported:
                self._make_way()
        self._catch_up()

    def report(self, activity: str) -> None:
        self.engine.tell_scheduler(Activity(self.name, activity))

    def attend(self) -> None:
        """While the training thread is blocked on something else."""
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


class Pacing:
    """All of an engine's `QuorumClient`, and what they need to know of the job and have to send."""

    def __init__(self) -> None:
        self._turns: dict[str, QuorumClient] = {}
        self.epoch = self._generation = 0
        self.ranks: Sequence[int] = ()
        self.servers: Sequence[int] = ()
        self.leaving = False
        self.operations: list[Operation] = []
        self.outgoing: list[Outgoing] = []

    def __bool__(self) -> bool:
        return bool(self._turns)

    def add(self, turns: QuorumClient) -> None:
        self._turns = {**self._turns, turns.name: turns}  # other threads iterate

    def remove(self, name: str) -> None:
        self._turns = {other: turns for other, turns in self._turns.items() if other != name}

    def on_answer(self, message: TurnAnswer) -> None:
        if turns := self._turns.get(message.name):
            turns.on_answer(message)

    def on_weights(self, message: Weights, payload: memoryview) -> None:
        if turns := self._turns.get(message.name):
            turns.on_weights(message, payload)

    def on_roster(self, roster: Roster) -> None:
        regrouped, self._generation = roster.generation != self._generation, roster.generation
        self.epoch, self.servers, self.outgoing = roster.epoch, range(len(roster.servers)), []
        self.ranks = [rank for rank, member in enumerate(roster.members) if member >= 0]
        for turns in self._turns.values():
            if regrouped:
                turns.on_regrouped()
            turns.on_epoch()

    def wait(self, over: Callable[[float], bool]) -> None:
        """Blocks until `over(seconds)` is true. A rank that waits for the others must not keep them waiting for it."""
        idle = [turns for turns in self._turns.values() if turns.thread is threading.current_thread()]
        patience = _PATIENCE_SECONDS if idle else _FAILURE_CHECK_SECONDS
        if over(patience):
            return
        for turns in idle:
            turns.report(BLOCKED)
        while not over(patience):
            for turns in idle:
                turns.attend()
        for turns in idle:
            turns.report(WORKING)
