"""When each gradient was ready, in the last few steps."""

import collections
import statistics
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from psrt.worker.stats import Meter

STEPS_KEPT = 5
PERIODS_KEPT = 9


class Reading(NamedTuple):
    seconds: float  # since the last step's results
    progress: float  # the share of the step's bytes that had travelled by then


class _Mark(NamedTuple):
    time: float
    moved_bytes: int
    event: Any  # a GPU runs behind the host, so only its own clock tells


class _Step(NamedTuple):
    start: _Mark
    gradients: list[tuple[Sequence[torch.Tensor], _Mark]]
    end: _Mark


def _seconds(start: _Mark, end: _Mark) -> float:
    if start.event is None or end.event is None:
        return end.time - start.time
    end.event.synchronize()
    return float(start.event.elapsed_time(end.event)) / 1000


class StepClock:
    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self.device = torch.device("cpu")
        self._start: _Mark | None = None
        self._gradients: list[tuple[Sequence[torch.Tensor], _Mark]] = []
        self._steps: collections.deque[_Step] = collections.deque(maxlen=PERIODS_KEPT)

    def _mark(self) -> _Mark:
        event = torch.cuda.Event(enable_timing=True) if self.device.type == "cuda" else None
        if event is not None:
            event.record(torch.cuda.current_stream(self.device))
        stats = self._meter.read()
        return _Mark(time.monotonic(), stats.bytes_sent + stats.bytes_received, event)

    def on_gradients(self, parameters: Sequence[torch.Tensor]) -> None:
        if self._start is None:
            self.device = parameters[0].device
        self._gradients.append((parameters, self._mark()))

    def on_step(self) -> None:
        end = self._mark()
        if self._start:
            self._steps.append(_Step(self._start, self._gradients, end))
        self._start, self._gradients = end, []

    def await_device(self) -> None:
        if event := self._mark().event:
            event.synchronize()

    def restart(self) -> None:
        """Forgets the steps so far, and starts the next one now."""
        self._steps.clear()
        self._start = self._mark()

    @property
    def steps(self) -> int:
        return len(self._steps)

    @property
    def last_step(self) -> float:
        return self._steps[-1].end.time - self._steps[-1].start.time

    def usual_step(self) -> float:
        """By the device's own clock, so it waits for that."""
        return statistics.median(_seconds(step.start, step.end) for step in self._steps)

    def readings(self) -> list[dict[torch.Tensor, Reading]]:
        steps = []
        for start, gradients, end in list(self._steps)[-STEPS_KEPT:]:
            moved = max(1, end.moved_bytes - start.moved_bytes)
            steps.append(
                {
                    p: Reading(_seconds(start, m), (m.moved_bytes - start.moved_bytes) / moved)
                    for parameters, m in gradients
                    for p in parameters
                }
            )
        return steps
