"""Chooses among a few ways to communicate, by timing those whose bytes promise a gain."""

from collections.abc import Mapping
from typing import NamedTuple

_MARGIN = 0.05  # by which another way must promise to win, since a few steps' times are noisy


class Rung(NamedTuple):
    link_seconds: float  # of a step
    steps: float  # to a loss, relative to exact training


class Ladder:
    """The rungs are given mildest first."""

    def __init__(self, slack: float) -> None:
        self._slack = max(slack, _MARGIN)
        self.timed: dict[str, float] = {}

    def after_timing(self, rungs: Mapping[str, Rung], name: str, seconds: float) -> str:
        """The next to time, or the choice if that has been timed."""
        self.timed[name] = seconds
        # The least, since a step includes its codec. It is too little where the link overlaps, so more is tried.
        compute = max(0.0, min(self.timed[key] - rungs[key].link_seconds for key in self.timed.keys() & rungs.keys()))
        costs = {key: self.timed.get(key, compute + rung.link_seconds) * rung.steps for key, rung in rungs.items()}
        return next(key for key, cost in costs.items() if cost <= (1 + self._slack) * min(costs.values()))
