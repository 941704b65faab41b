"""Asynchronous training. The engine's thread keeps the copy, so it can offer it whatever the program is doing."""

import time
from typing import Any

from psrt.errors import PeerTimeoutError
from psrt.protocol.pace_messages import Weights
from psrt.worker.round_driver import RoundDriver
from psrt.worker.weight_copy import Encoded, WeightCopy


class AsyncWeights(RoundDriver[Any]):
    """It has turns in place of rounds."""

    _copy: WeightCopy | None = None
    _answered = False

    @property
    def lingers(self) -> bool:
        return self._copy is not None

    def start(self, copy: WeightCopy) -> None:
        def adopt() -> None:
            self._copy = copy
            self.on_epoch(is_regrouped=False)

        self.engine.call_soon(adopt)

    def await_turn(self, staleness: int) -> None:
        with self.updating() as rounds:
            rounds.ask_for_turn(staleness, time.monotonic())
        self.wait(lambda seconds: self.happens(lambda: rounds.is_over, seconds))

    def exchange(self, change: Encoded | None) -> None:
        """Returns once the copy holds the servers' weights, with `change` in them."""

        def send() -> None:
            assert self._copy is not None
            self.engine.pacing.outgoing += self._copy.exchange(change)
            self._notify()

        self._answered, limit = False, self.engine.config.timeout
        self.engine.call_soon(send)
        deadline = time.monotonic() + limit
        self.wait(lambda seconds: self.happens(lambda: self._answered, seconds) or time.monotonic() > deadline)
        if not self._answered:
            awaited = f"the servers to send the weights of {self.name}"
            raise PeerTimeoutError(f"rank {self.engine.rank} has waited {limit:g} s (PSRT_TIMEOUT) for {awaited}")

    def on_weights(self, message: Weights, payload: memoryview) -> None:
        if self._copy and not self._copy.settled:
            self._copy.on_weights(message, payload)
            self._notify()

    def _notify(self) -> None:
        if self._copy and self._copy.settled:
            with self.updating():
                self._answered = True

    def on_epoch(self, is_regrouped: bool) -> None:
        if self._copy:
            pacing = self.engine.pacing
            pacing.outgoing += self._copy.on_epoch(pacing.epoch, pacing.ranks, pacing.servers)
