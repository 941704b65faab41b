"""When "auto" measures the job again: soon after its steps or rounds have drifted, and now and then anyway."""

import statistics

_WINDOW_SECONDS, _WINDOW_STEPS, _WINDOW_ROUNDS = 2.0, 5, 4
_DRIFT_IN_LOCKSTEP, _DRIFT = 1.15, 1.6  # rounds come in bursts, and so vary more than steps
_DRIFTED_WINDOWS = 2  # one alone is often a hiccup
_LEARNING_WINDOWS = 4  # after a survey, these show how much steps vary by themselves
# Seconds of training for each second of measuring. A faster link need not show in the steps, so look anyway.
_PATIENCE_AFTER_DRIFT, _PATIENCE = 5, 200


_Range = tuple[float, float]


def _range_of(seconds: list[float]) -> _Range:
    """Without the slowest fifth, which may be pauses."""
    ordered = sorted(seconds)
    return ordered[0], ordered[-1 - len(ordered) // 5]


class Tuner:
    def __init__(self) -> None:
        self._steps: list[float] = []
        self._rounds: list[float] = []
        self._usual: list[_Range] = []
        self._window_start = self._surveyed_at = self._cost = self._last_step = 0.0
        self._patience, self._drifted, self._windows = _PATIENCE_AFTER_DRIFT, 0, 0
        self._probed_bytes = self._bytes_at_survey = 0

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
            if fragments:  # a round that takes a small part of a step says nothing by its changes
                self._compare([(s, s) for s in (step, statistics.median(self._rounds) + step / 2)], _DRIFT)
            else:
                self._compare([_range_of(self._steps)], _DRIFT_IN_LOCKSTEP)
            self._steps, self._rounds, self._window_start = [], [], now

    def _compare(self, window: list[_Range], drift: float) -> None:
        pairs = list(zip(window, self._usual or window, strict=False))
        differs = any(max(new[0], old[0]) > drift * min(new[1], old[1]) for new, old in pairs)
        self._drifted, self._windows = self._drifted + 1 if differs else 0, self._windows + 1
        if not differs and self._windows <= _LEARNING_WINDOWS:
            self._usual = [(min(new[0], old[0]), max(new[1], old[1])) for new, old in pairs]

    def wants_survey(self, now: float, sent_bytes: int = 0) -> bool:
        """Without a drift, probes stay as small a part of the bytes as of the time."""
        if self._drifted >= _DRIFTED_WINDOWS:
            return now - self._surveyed_at > self._patience * self._cost
        has_sent_enough = sent_bytes - self._bytes_at_survey >= _PATIENCE * self._probed_bytes
        return now - self._surveyed_at > _PATIENCE * self._cost and has_sent_enough

    def on_probes(self, sent_before: int, sent_after: int) -> None:
        self._probed_bytes, self._bytes_at_survey = sent_after - sent_before, sent_after

    def on_survey(self, seconds: float, now: float, was_useful: bool, expected_step: float = 0.0) -> None:
        self._last_step = self.step_seconds
        self._patience = _PATIENCE_AFTER_DRIFT if was_useful else min(_PATIENCE, 3 * self._patience)
        self._cost, self._drifted, self._windows = max(seconds, 0.1), 0, 0
        self._usual = [(expected_step, expected_step)] if expected_step else []
        self._steps, self._rounds, self._window_start, self._surveyed_at = [], [], now, now
