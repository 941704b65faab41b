"""First k of n: every replica applies every round, with the gradients of whoever was ready for it."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from psrt.protocol.pace_messages import FINISHED
from psrt.sync.policy import FirstK
from psrt.sync.rounds import Quorum
from psrt.torch._paces.hyperparameters import Hyperparameters
from psrt.torch._paces.inner_state import share_inner_state
from psrt.torch._paces.pacer import Pacer
from psrt.torch._paces.parcels import Parcel, ParcelSender
from psrt.torch._replica.table import Table
from psrt.torch._runtime.buffers import in_layout_of
from psrt.worker.round_driver import RoundDriver


class FirstKPacer(Pacer[FirstK]):
    has_free_rounds = True

    def __init__(self, pace: FirstK, table: Table) -> None:
        super().__init__(pace, table)
        quorum = Quorum(pace.k, deadline=pace.deadline, backlog=pace.staleness)
        self._driver: RoundDriver[Parcel] = RoundDriver(self.engine, table.prefix, table.prefix, quorum, self)
        self._steps = 0

    def start(self, parameters: list[torch.Tensor]) -> None:
        super().start(parameters)
        self._make_replicas_equal()
        self._settings = Hyperparameters(self.alive_optimizers()[0])
        self._sender = ParcelSender(self.table, [parameters], len(parameters), self._settings.length, is_wide=False)
        with self._driver.held():
            rounds = self._driver.rounds
            rounds.run, rounds.pushed, rounds.island, self._driver.is_running = self.runs, 0, self.engine.rank, True

    def _make_replicas_equal(self) -> None:
        self.share(self.parameters)
        share_inner_state(self.table, self.alive_optimizers()[0], with_groups=False)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        with self._driver.held():
            parcel, self._steps = self._sender.parcel(0, is_own=True), self._steps + 1
            for parameter, values in parcel.values():
                values.zero_() if parameter.grad is None else values.copy_(parameter.grad.detach().to_dense())
            if is_finite := self.is_finite(parcel.buffers):
                parcel.shares[1:] = torch.tensor(
                    [parameter.grad is not None for parameter in self.parameters], device="cpu"
                )
            # Whoever has stepped most often is furthest along a learning-rate schedule.
            parcel.signals[1:] = self._settings.ballot(self._steps * self.engine.size + self.engine.rank)
            self._apply_logged(len(self._driver.log) - self.pace.staleness + 1)
            self._driver.offer(self._sender.seal(parcel, is_finite, 1))
            self._apply_logged(len(self._driver.log))
            self.engine.count_step()
        return loss

    def finish(self) -> None:
        with self._driver.held():
            self._driver.begin_rest(FINISHED)
            is_whole = self._driver.end_rest().whole
            self._apply_logged(len(self._driver.log))
            self.stop()
        if is_whole:  # the script may have edited weights between steps, and each rank at other rounds
            self._make_replicas_equal()

    def stop(self) -> None:
        self._driver.is_running = False

    def zeros(self, fragment: int) -> Parcel:
        return self._sender.parcel(0, is_own=False)

    def push(self, number: int, payload: Parcel, when_done: Callable[[], None]) -> None:
        self._sender.push(number, payload, when_done)

    def make_room(self) -> None:
        """A round changes the model."""

    def catch_up(self) -> None:
        log = self._driver.log
        if len(log) >= self.pace.staleness:
            self._apply_logged(len(list(itertools.takewhile(lambda parcel: parcel.wait(0), log))))

    def _apply_logged(self, count: int) -> None:
        own = [parameter.grad for parameter in self.parameters]
        try:
            for _ in range(count):
                self._driver.await_round(self._driver.log[0])
                self._apply(self._driver.log.popleft())
        finally:
            for parameter, gradient in zip(self.parameters, own, strict=True):
                parameter.grad = gradient

    def _apply(self, parcel: Parcel) -> None:
        means = dict(self._sender.results(parcel))
        for parameter, is_present in zip(self.parameters, parcel.shares[1:].tolist(), strict=True):
            mean = means.get(parameter)
            # Residuals drain in every round, also in one in which no rank had this gradient.
            is_due = mean is not None and (is_present or (self.table.has_residuals and mean.any()))
            parameter.grad = in_layout_of(parameter, mean) if mean is not None and is_due else None
        with self._settings.of_round(parcel.signals[1:]), torch.inference_mode(False):
            self.take_step()
        self.rounds += 1
