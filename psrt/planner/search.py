"""Searches for the plan that reaches a loss soonest within an error budget, then for the mildest that comes close."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from psrt.planner.costs import Seconds
from psrt.planner.timeline import Choices, Timeline

_GAIN = 1e-7  # a relative change below this is rounding
_KICKS = 1500  # divided by the tensors, of which each matters less when they are many
_MOST_TENSORS = 256  # the search is quadratic, so beyond this neighbours share a choice


class Search:
    """Option 0 is no compression. `sizes` is by tensor. A plan's cost is its step, times 1 + `price` * its error."""

    def __init__(self, timeline: Timeline, sizes: Seconds, budget: float, price: float) -> None:
        self._price, self._run_of = price, np.arange(len(sizes))
        if len(timeline.movable) > _MOST_TENSORS:
            timeline, self._run_of = timeline.bundled(sizes, _MOST_TENSORS)
            sizes = np.bincount(self._run_of, sizes).astype(float)
        self._timeline, self._budget = timeline, budget * (1 + _GAIN)
        self._movable, self._rows = timeline.movable, np.arange(len(timeline.movable))
        self._largest_first = np.lexsort((-self._rows, -sizes[self._movable]))
        self._dense = np.zeros(len(sizes), np.intp)

    def _added_error(self, choices: Choices) -> Seconds:
        errors = self._timeline.errors
        return errors - errors[self._rows, choices[self._movable]][:, None]

    def _cost(self, choices: Choices) -> float:
        return self._timeline.cost(choices, self._price)

    def _neighbours(self, choices: Choices) -> Seconds:
        errors = self._timeline.error(choices) + self._added_error(choices)
        return self._timeline.neighbours(choices) * (1 + self._price * errors)

    def _affordable(self, choices: Choices) -> Seconds:
        room = self._budget - self._timeline.error(choices)
        return np.where(self._added_error(choices) <= room, self._neighbours(choices), np.inf)

    def _with(self, choices: Choices, row: int | np.intp, option: int | np.intp) -> Choices:
        changed = choices.copy()
        changed[self._movable[row]] = option
        return changed

    def _uniform_plans(self) -> Iterator[Choices]:
        for option in range(self._timeline.errors.shape[1]):
            choices = self._dense.copy()
            choices[self._movable] = option
            if self._timeline.error(choices) <= self._budget:
                yield choices

    def _largest_to_smallest(self) -> Choices:
        """Espresso's pass. It leaves a tensor dense if an idle gap follows it, since no option then gains."""
        choices, costs = self._dense, self._affordable(self._dense)
        for row in self._largest_first:
            if costs[row].min() < costs[row, 0] * (1 - _GAIN):
                choices = self._with(choices, row, costs[row].argmin())
                costs = self._affordable(choices)
        return choices

    def _descend(
        self, choices: Choices, thrifty: bool = False, fixed: int | None = None, most: int = 1 << 30
    ) -> Choices:
        """Makes the change that gains most, or most for its error, until none gains."""
        cost = self._cost(choices)
        for _ in range(most):
            costs = self._affordable(choices)
            if fixed is not None:
                costs[fixed] = np.inf
            over_budget = self._timeline.error(choices) > self._budget
            gains = -costs if over_budget else np.where(costs < cost * (1 - _GAIN), cost - costs, -np.inf)
            if thrifty:
                gains /= np.maximum(self._added_error(choices), 1e-12)
            row, option = np.unravel_index(gains.argmax(), gains.shape)
            if gains[row, option] == -np.inf:
                break
            choices, cost = self._with(choices, row, option), costs[row, option]
        return choices

    def _kicked(self, best: Choices) -> Choices:
        """Forces a change on a large tensor and lets the others adapt. This finds trades between tensors."""
        cost, options = self._cost(best), range(self._timeline.errors.shape[1])
        kicks = list(itertools.product(self._largest_first.tolist(), options))
        fruitless = 0
        for row, option in itertools.islice(itertools.cycle(kicks), _KICKS // len(self._movable)):
            fruitless += 1
            if fruitless > len(kicks):
                break
            if option != best[self._movable[row]]:
                trial = self._descend(self._with(best, row, option), fixed=row, most=3)
                trial_cost = self._cost(trial)
                if trial_cost < cost * (1 - _GAIN) and self._timeline.error(trial) <= self._budget:
                    best, cost, fruitless = trial, trial_cost, 0
        return self._descend(best)

    def cheapest(self) -> Choices:
        return self._cheapest()[self._run_of]

    def _cheapest(self) -> Choices:
        if not len(self._movable):
            return self._dense
        starts = [self._largest_to_smallest(), min(self._uniform_plans(), key=self._cost)]
        if math.isfinite(self._budget):
            starts.append(self._descend(self._dense, thrifty=True))
        return self._kicked(min(map(self._descend, starts), key=self._cost))

    def mildest(self, slack: float) -> Choices:
        """No compression if that comes close. Otherwise never dearer than one option for all."""
        cheapest = self._cheapest()
        limit = self._cost(cheapest) * (1 + slack) * (1 + _GAIN)
        if self._cost(self._dense) <= limit:
            return self._dense[self._run_of]
        uniform = min(self._uniform_plans(), key=self._cost)
        return self._relax(cheapest, min(limit, self._cost(uniform)))[self._run_of]

    def _relax(self, choices: Choices, limit: float) -> Choices:
        """Sheds the error that takes least, in cost and on the link, while the cost stays within `limit`."""
        link = self._timeline.link_seconds
        while True:
            cost, costs = self._cost(choices), self._neighbours(choices)
            shed = np.where(costs <= limit, -self._added_error(choices), 0.0)
            added = link - link[self._rows, choices[self._movable]][:, None]
            worth = shed / (np.maximum(costs - cost, 0) + np.maximum(added, 0) + 1e-15)
            row, option = np.unravel_index(worth.argmax(), worth.shape)
            if worth[row, option] <= 0:
                return choices
            choices = self._with(choices, row, option)
