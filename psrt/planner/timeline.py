"""The length of a step.

Tensors are cut into partitions, so the engine, the link and the server work on one tensor at once, and each is a
queue of its own. Each serves the latest gradient first. So a gradient has left a queue, at the latest, when that has
done its work and all later gradients', and the bound is exact for the one that leaves last.
"""

import numpy as np
from numpy.typing import NDArray

from psrt.planner.costs import RESOURCES, Costs, Seconds

Choices = NDArray[np.intp]  # an option for each tensor


def delayed(ready: Seconds, costs: Costs) -> Seconds:
    """When each gradient is ready, after the stalls of the earlier ones."""
    return ready + np.cumsum(costs.stall) - costs.stall


def _finishes(ready: Seconds, costs: Costs) -> Seconds:
    """By tensor and resource."""
    return (delayed(ready, costs) + costs.own)[:, None] + np.cumsum(costs.queued[::-1], axis=0)[::-1]


def step_seconds(ready: Seconds, costs: Costs) -> float:
    return float(_finishes(ready, costs).max())


def busy_periods(arrivals: Seconds, work: Seconds) -> list[tuple[float, float]]:
    """When one queue works."""
    periods: list[tuple[float, float]] = []
    for arrival, seconds in sorted(zip(arrivals.tolist(), work.tolist(), strict=True)):
        start, end = periods.pop() if periods and periods[-1][1] >= arrival else (arrival, arrival)
        periods.append((start, end + seconds))
    return periods


class Timeline:
    """Of every plan that a table of costs allows."""

    def __init__(self, ready: Seconds, table: Costs, movable: Choices) -> None:
        self.movable = movable  # the tensors whose options differ
        self._ready, self._table, self._all = ready, table, np.arange(len(ready))
        self._options = Costs(*(column[movable] for column in table))
        self._queued = np.ascontiguousarray(self._options.queued.transpose(2, 0, 1))
        # By movable tensor and option.
        self.errors, self.link_seconds = self._options.error, self._queued[RESOURCES.index("link")]

    def bundled(self, sizes: Seconds, count: int) -> tuple["Timeline", Choices]:
        """With about `count` runs of neighbours for tensors, and each tensor's run. Large ones stay apart."""
        weights = np.zeros(len(sizes))
        weights[self.movable] = sizes[self.movable] / sizes[self.movable].sum() + 1 / len(self.movable)
        marks = ((np.cumsum(weights) - weights / 2) * count / 2).astype(np.intp)
        _, starts, run_of = np.unique(marks, return_index=True, return_inverse=True)
        summed = Costs(*(np.add.reduceat(column, starts) for column in self._table))
        table = summed._replace(own=np.maximum.reduceat(self._table.own, starts))
        return Timeline(np.maximum.reduceat(self._ready, starts), table, np.unique(run_of[self.movable])), run_of

    def costs(self, choices: Choices) -> Costs:
        return Costs(*(column[self._all, choices] for column in self._table))

    def seconds(self, choices: Choices) -> float:
        return step_seconds(self._ready, self.costs(choices))

    def error(self, choices: Choices) -> float:
        return float(self._table.error[self._all, choices].sum())

    def cost(self, choices: Choices, price: float) -> float:
        return self.seconds(choices) * (1 + price * self.error(choices))

    def neighbours(self, choices: Choices) -> Seconds:
        """By movable tensor and option: the step, if that tensor alone took that option."""
        costs, movable = self.costs(choices), self.movable
        finishes = np.full((len(choices) + 2, costs.queued.shape[1]), -np.inf)
        finishes[1:-1] = _finishes(self._ready, costs)
        # A change adds to the queues of the tensors before it, and to the stalls of those after it.
        earlier = np.maximum.accumulate(finishes)[movable] - costs.queued[movable]
        itself = finishes[movable + 1] - costs.queued[movable] - costs.own[movable, None]
        later = np.maximum.accumulate(finishes.max(axis=1)[::-1])[::-1][movable + 2] - costs.stall[movable]
        up_to_it = np.maximum(earlier.T[:, :, None], itself.T[:, :, None] + self._options.own) + self._queued
        return np.maximum(up_to_it.max(axis=0), later[:, None] + self._options.stall)
