"""The door by which optimizers that have left lockstep reach the engine's thread."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from psrt.protocol.messages import Roster
from psrt.protocol.pace_messages import TurnAnswer, Weights
from psrt.worker.operation import Operation
from psrt.worker.relaxed.weight_copy import Outgoing

if TYPE_CHECKING:
    from psrt.worker.engine import Engine

PATIENCE_SECONDS = 0.02  # a wait that is over sooner is not worth two messages
REMINDER_SECONDS = 60.0
_FAILURE_CHECK_SECONDS = 0.25


class PaceClient:
    """One optimizer's. The `on_` methods run on the engine's thread, and the rest on the one that trains."""

    lingers = False  # whether the others' rounds need this engine after its program has ended

    def __init__(self, engine: "Engine", name: str, wrapper: str) -> None:
        """The scheduler knows it by `name`, and it lasts as long as `wrapper`."""
        self.engine, self.name, self.wrapper = engine, name, wrapper
        self.changed = threading.Condition()
        self.thread: threading.Thread | None = None  # the one that trains, between its calls
        self.alarm = math.inf
        engine.pacing.add(self)

    def on_answer(self, message: TurnAnswer) -> None:
        raise NotImplementedError

    def on_weights(self, message: Weights, payload: memoryview) -> None:
        pass

    def on_epoch(self) -> None:
        pass

    def on_regrouped(self) -> None:
        pass

    def on_alarm(self) -> None:
        pass

    def set_blocked(self, blocked: bool) -> None:
        """Whether the training thread is waiting for something else of psrt's."""
        raise NotImplementedError

    def attend(self) -> None:
        """Now and then, while it is."""
        raise NotImplementedError

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self.thread = None
        try:
            yield
        finally:
            self.thread = threading.current_thread()

    def happens(self, condition: Callable[[], Any], seconds: float) -> bool:
        if self.engine.failed:
            self.engine.submit([])  # raises the cause
        with self.changed:
            return bool(self.changed.wait_for(condition, seconds))

    def wait(self, condition: Callable[[], Any], seconds: float) -> bool:
        """False if `seconds` passed first. Raises if the job fails."""
        started = time.monotonic()

        def over(patience: float) -> bool:
            remaining = started + seconds - time.monotonic()
            return self.happens(condition, min(patience, remaining)) or remaining <= patience

        self.engine.pacing.wait(over)
        self.engine.meter.wait_seconds += time.monotonic() - started
        return bool(condition())


class Pacing:
    """All of an engine's `PaceClient`, and what they need to know of the job and have to send."""

    def __init__(self) -> None:
        self._clients: dict[str, PaceClient] = {}
        self.epoch = self._generation = 0
        self.ranks: Sequence[int] = ()
        self.servers: Sequence[int] = ()
        self.leaving = False
        self.operations: list[Operation] = []
        self.outgoing: list[Outgoing] = []

    def __bool__(self) -> bool:
        return bool(self._clients)

    def add(self, client: PaceClient) -> None:
        self._clients = {**self._clients, client.name: client}  # other threads iterate

    def remove(self, wrapper: str) -> None:
        self._clients = {name: client for name, client in self._clients.items() if client.wrapper != wrapper}

    @property
    def lingers(self) -> bool:
        return any(client.lingers for client in self._clients.values())

    @property
    def alarm(self) -> float:
        return min((client.alarm for client in self._clients.values()), default=math.inf)

    def on_time(self, now: float) -> None:
        for client in self._clients.values():
            if client.alarm <= now:
                client.on_alarm()

    def on_answer(self, message: TurnAnswer) -> None:
        if client := self._clients.get(message.name):
            client.on_answer(message)

    def on_weights(self, message: Weights, payload: memoryview) -> None:
        if client := self._clients.get(message.name):
            client.on_weights(message, payload)

    def on_roster(self, roster: Roster) -> None:
        regrouped, self._generation = roster.generation != self._generation, roster.generation
        self.epoch, self.servers, self.outgoing = roster.epoch, range(len(roster.servers)), []
        self.ranks = [rank for rank, member in enumerate(roster.members) if member >= 0]
        for client in self._clients.values():
            if regrouped:
                client.on_regrouped()
            client.on_epoch()

    def wait(self, over: Callable[[float], bool]) -> None:
        """Blocks until `over(seconds)` is true. A rank that waits for the others must not keep them waiting for it."""
        idle = [client for client in self._clients.values() if client.thread is threading.current_thread()]
        patience = PATIENCE_SECONDS if idle else _FAILURE_CHECK_SECONDS
        if over(patience):
            return
        for client in idle:
            client.set_blocked(True)
        try:
            while not over(patience):
                for client in idle:
                    client.attend()
        finally:
            for client in () if idle and idle[0].engine.failed else idle:
                client.set_blocked(False)
