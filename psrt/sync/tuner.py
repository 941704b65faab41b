"""When "auto" measures the job again: soon after its steps or rounds have drifted, and now and then anyway."""

import statistics

_WINDOW_SECONDS, _WINDOW_STEPS, _WINDOW_ROUNDS = 2.0, 5, 4
_DRIFT_IN_LOCKSTEP, _DRIFT = 1.15, 1.6  # rounds come in bursts, and so vary more than steps
_DRIFTED_WINDOWS = 2  # one alone is often a hiccup
# Seconds of training for each second of measuring. A faster link need not show in the steps, so look anyway.
_PATIENCE_AFTER_DRIFT, _PATIENCE = 5, 200


class Tuner:
    def __init__(self) -> None:
        self._steps: list[float] = []
        self._rounds: list[float] = []
        self._usual: tuple[float, ...] = ()
        self._window_start = self._surveyed_at = self._cost = self._last_step = 0.0
        self._patience, self._drifted = _PATIENCE_AFTER_DRIFT, 0

    @property
    def step_seconds(self) -> float:
        """0 until one has been timed."""
        if not self._last_step:
            return min(self._steps, default=0.0)  # a run's first steps are slow
        return statistics.median(self._steps) if len(self._steps) > 2 else self._last_step

    def on_round(self, seconds: float) -> None:
        self._rounds.append(seconds)

    def on_step(self, seconds: float, now: float, fragments: int = 0) -> None:
        """With `fragments`, it is a local step, and a window holds a round of each."""
        self._steps.append(seconds)
        has_rounds = not fragments or len(self._rounds) >= max(_WINDOW_ROUNDS, fragments)
        if has_rounds and len(self._steps) >= _WINDOW_STEPS and now - self._window_start >= _WINDOW_SECONDS:
            step = self._last_step = statistics.median(self._steps)
            # A round that takes a small part of a step says nothing by its changes.
            window = (step, statistics.median(self._rounds) + step / 2) if fragments else (step,)
            self._usual, drift = self._usual or window, _DRIFT if fragments else _DRIFT_IN_LOCKSTEP
            differs = any(max(pair) > drift * min(pair) for pair in zip(window, self._usual, strict=False))
            self._drifted = self._drifted + 1 if differs else 0
            self._steps, self._rounds, self._window_start = [], [], now

    def wants_survey(self, now: float) -> bool:
        patience = self._patience if self._drifted >= _DRIFTED_WINDOWS else _PATIENCE
        return now - self._surveyed_at > patience * self._cost

    def on_survey(self, seconds: float, now: float, was_useful: bool, expected_step: float = 0.0) -> None:
        self._last_step = self.step_seconds
        self._patience = _PATIENCE_AFTER_DRIFT if was_useful else min(_PATIENCE, 3 * self._patience)
        self._cost, self._drifted, self._usual = max(seconds, 0.1), 0, (expected_step,) if expected_step else ()
        self._steps, self._rounds, self._window_start, self._surveyed_at = [], [], now, now
