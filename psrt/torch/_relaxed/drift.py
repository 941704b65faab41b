"""Notices when the link or the steps are no longer those that the pace was chosen for."""

import statistics
import time

_WINDOW_SECONDS, _WINDOW_ROUNDS = 2.0, 4
_DRIFT, _DRIFTED_WINDOWS = 1.6, 2  # one alone is often a hiccup
# Seconds of training for each second of measuring. A faster link need not show in the rounds, so look anyway.
_PATIENCE_AFTER_DRIFT, _PATIENCE = 5, 200


class Drift:
    def __init__(self) -> None:
        self._steps: list[float] = []
        self._rounds: list[float] = []
        self._usual: tuple[float, float] | None = None
        self._window_start = self._measured_at = time.monotonic()
        self._cost, self._patience, self._drifted = 1.0, _PATIENCE_AFTER_DRIFT, 0
        self._last_step = 0.0

    @property
    def step_seconds(self) -> float:
        if not self._last_step:
            return min(self._steps)  # a run's first steps are slow
        return statistics.median(self._steps) if len(self._steps) > 2 else self._last_step

    @property
    def has_steps(self) -> bool:
        return bool(self._steps or self._last_step)

    def on_step(self, seconds: float) -> None:
        self._steps.append(seconds)

    def on_round(self, seconds: float, in_period: int) -> None:
        self._rounds.append(seconds)
        now = time.monotonic()
        is_full = len(self._rounds) >= _WINDOW_ROUNDS and len(self._rounds) % in_period == 0
        if is_full and self._steps and now - self._window_start >= _WINDOW_SECONDS:
            # A round that takes a small part of a step says nothing by its changes.
            self._last_step = statistics.median(self._steps)
            window = self._last_step, statistics.median(self._rounds) + self._last_step / 2
            self._usual = self._usual or window
            differs = any(max(pair) > _DRIFT * min(pair) for pair in zip(window, self._usual, strict=True))
            self._drifted = self._drifted + 1 if differs else 0
            self._steps, self._rounds, self._window_start = [], [], now

    @property
    def wants_survey(self) -> bool:
        patience = self._patience if self._drifted >= _DRIFTED_WINDOWS else _PATIENCE
        return time.monotonic() - self._measured_at > patience * self._cost

    def on_survey(self, seconds: float, was_useful: bool) -> None:
        self._last_step = self.step_seconds if self.has_steps else 0.0
        self._patience = _PATIENCE_AFTER_DRIFT if was_useful else min(_PATIENCE, 3 * self._patience)
        self._cost, self._drifted, self._usual = max(seconds, 0.1), 0, None
        self._steps, self._rounds = [], []
        self._window_start = self._measured_at = time.monotonic()
