"""Asynchronous training. The engine's thread keeps the copy, so it can offer it whatever the program is doing."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from psrt.protocol.pace_messages import Weights
from psrt.worker.relaxed.quorum_client import QuorumClient
from psrt.worker.relaxed.weight_copy import Encoded, WeightCopy

if TYPE_CHECKING:
    from psrt.worker.engine import Engine


class AsyncWeights(QuorumClient):
    def __init__(self, engine: "Engine", name: str, catch_up: Callable[[], None]) -> None:
        self._copy: WeightCopy | None = None
        self._answered = False
        super().__init__(engine, name, catch_up)

    def start(self, copy: WeightCopy) -> None:
        def adopt() -> None:
            self._copy = copy
            self.on_epoch()

        self.engine.call_soon(adopt)

    def exchange(self, change: Encoded | None) -> None:
        """Returns once the copy holds the servers' weights, with `change` in them."""

        def send() -> None:
            assert self._copy is not None
            self.engine.pacing.outgoing += self._copy.exchange(change)
            self._notify()

        self._answered = False
        self.engine.call_soon(send)
        if not self.wait(lambda: self._answered, self.engine.config.timeout):
            raise self.timed_out(f"the servers to send the weights of {self.name}")

    def on_weights(self, message: Weights, payload: memoryview) -> None:
        if self._copy and not self._copy.settled:
            self._copy.on_weights(message, payload)
            self._notify()

    def _notify(self) -> None:
        if self._copy and self._copy.settled:
            with self.changed:
                self._answered = True
                self.changed.notify_all()

    def on_epoch(self) -> None:
        if self._copy:
            pacing = self.engine.pacing
            pacing.outgoing += self._copy.on_epoch(pacing.epoch, pacing.ranks, pacing.servers)
