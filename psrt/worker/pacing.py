"""The door by which paces reach the engine's thread."""

import math
import threading
from collections.abc import Callable, Sequence
from typing import Protocol

from psrt.protocol.messages import Roster
from psrt.protocol.pace_messages import PaceAnswer, Weights
from psrt.worker.weight_copy import Outgoing

PATIENCE_SECONDS = 0.02
_FAILURE_CHECK_SECONDS = 0.25


class PaceClient(Protocol):
    """The `on_` methods run on the engine's thread, and the rest on the one that trains."""

    name: str
    wrapper: str  # it lasts as long as that
    thread: threading.Thread | None  # the one that trains, between its calls

    @property
    def lingers(self) -> bool: ...

    @property
    def has_unsent(self) -> bool: ...

    @property
    def alarm(self) -> float: ...

    def on_time(self) -> None: ...

    def on_answer(self, message: PaceAnswer) -> None: ...

    def on_weights(self, message: Weights, payload: memoryview) -> None: ...

    def on_epoch(self, is_regrouped: bool) -> None: ...

    def while_blocked(self) -> None: ...

    def after_blocked(self) -> None: ...


class Pacing:
    """All of an engine's clients, and what they need to know of the job and have to send."""

    def __init__(self) -> None:
        self._clients: dict[str, PaceClient] = {}
        self.epoch = self._generation = 0
        self.ranks: Sequence[int] = ()
        self.servers: Sequence[int] = ()
        self.leaving = False
        self.outgoing: list[Outgoing] = []

    def __bool__(self) -> bool:
        return bool(self._clients)

    def add(self, client: PaceClient) -> None:
        self._clients = {**self._clients, client.name: client}  # other threads iterate

    def remove(self, wrapper: str) -> None:
        self._clients = {name: client for name, client in self._clients.items() if client.wrapper != wrapper}

    @property
    def lingers(self) -> bool:
        """Whether the others' rounds need this engine after its program has ended."""
        return any(client.lingers for client in self._clients.values())

    @property
    def has_unsent(self) -> bool:
        return any(client.has_unsent for client in self._clients.values())

    @property
    def alarm(self) -> float:
        return min((client.alarm for client in self._clients.values()), default=math.inf)

    def on_time(self, now: float) -> None:
        for client in self._clients.values():
            if client.alarm <= now:
                client.on_time()

    def on_answer(self, message: PaceAnswer) -> None:
        if client := self._clients.get(message.name):
            client.on_answer(message)

    def on_weights(self, message: Weights, payload: memoryview) -> None:
        if client := self._clients.get(message.name):
            client.on_weights(message, payload)

    def on_roster(self, roster: Roster) -> None:
        is_regrouped, self._generation = roster.generation != self._generation, roster.generation
        self.epoch, self.servers, self.outgoing = roster.epoch, range(len(roster.servers)), []
        self.ranks = [rank for rank, member in enumerate(roster.members) if member >= 0]
        for client in self._clients.values():
            client.on_epoch(is_regrouped)

    def wait(self, over: Callable[[float], bool]) -> None:
        """Blocks until `over(seconds)` is true. A rank that waits for the others must not keep them waiting for it."""
        idle = [client for client in self._clients.values() if client.thread is threading.current_thread()]
        while not over(PATIENCE_SECONDS if idle else _FAILURE_CHECK_SECONDS):
            for client in idle:
                client.while_blocked()
        for client in idle:
            client.after_blocked()
