"""Searches a timeline for the fastest plan within an error budget, and then for the mildest that comes close."""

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
    """Option 0 is no compression. `sizes` is by tensor."""

    def __init__(self, timeline: Timeline, sizes: Seconds, budget: float) -> None:
        self._run_of = np.arange(len(sizes))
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

    def _affordable_steps(self, choices: Choices) -> Seconds:
        room = self._budget - self._timeline.error(choices)
        return np.where(self._added_error(choices) <= room, self._timeline.neighbours(choices), np.inf)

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
        choices, steps = self._dense, self._affordable_steps(self._dense)
        for row in self._largest_first:
            if steps[row].min() < steps[row, 0] * (1 - _GAIN):
                choices = self._with(choices, row, steps[row].argmin())
                steps = self._affordable_steps(choices)
        return choices

    def _descend(
        self, choices: Choices, thrifty: bool = False, fixed: int | None = None, most: int = 1 << 30
    ) -> Choices:
        """Makes the change that gains most, or most for its error, until none gains."""
        seconds = self._timeline.seconds(choices)
        for _ in range(most):
            steps = self._affordable_steps(choices)
            if fixed is not None:
                steps[fixed] = np.inf
            over_budget = self._timeline.error(choices) > self._budget
            gains = -steps if over_budget else np.where(steps < seconds * (1 - _GAIN), seconds - steps, -np.inf)
            if thrifty:
                gains /= np.maximum(self._added_error(choices), 1e-12)
            row, option = np.unravel_index(gains.argmax(), gains.shape)
            if gains[row, option] == -np.inf:
                break
            choices, seconds = self._with(choices, row, option), steps[row, option]
        return choices

    def _kicked(self, best: Choices) -> Choices:
        """Forces a change on a large tensor and lets the others adapt. This finds trades between tensors."""
        seconds, options = self._timeline.seconds(best), range(self._timeline.errors.shape[1])
        kicks = list(itertools.product(self._largest_first.tolist(), options))
        fruitless = 0
        for row, option in itertools.islice(itertools.cycle(kicks), _KICKS // len(self._movable)):
            fruitless += 1
            if fruitless > len(kicks):
                break
            if option != best[self._movable[row]]:
                trial = self._descend(self._with(best, row, option), fixed=row, most=3)
                trial_seconds = self._timeline.seconds(trial)
                if trial_seconds < seconds * (1 - _GAIN) and self._timeline.error(trial) <= self._budget:
                    best, seconds, fruitless = trial, trial_seconds, 0
        return self._descend(best)

    def fastest(self) -> Choices:
        return self._fastest()[self._run_of]

    def _fastest(self) -> Choices:
        if not len(self._movable):
            return self._dense
        starts = [self._largest_to_smallest(), min(self._uniform_plans(), key=self._timeline.seconds)]
        if math.isfinite(self._budget):
            starts.append(self._descend(self._dense, thrifty=True))
        return self._kicked(min(map(self._descend, starts), key=self._timeline.seconds))

    def mildest(self, slack: float) -> Choices:
        """No compression if that comes close. Otherwise never slower than one option for all."""
        timeline, fastest = self._timeline, self._fastest()
        limit = timeline.seconds(fastest) * (1 + slack) * (1 + _GAIN)
        if timeline.seconds(self._dense) <= limit:
            return self._dense[self._run_of]
        uniform = min(self._uniform_plans(), key=timeline.seconds)
        return self._relax(fastest, min(limit, timeline.seconds(uniform)))[self._run_of]

    def _relax(self, choices: Choices, limit: float) -> Choices:
        """Sheds the error that costs least time, in the step and on the link, while the step stays within `limit`."""
        link = self._timeline.link_seconds
        while True:
            seconds, steps = self._timeline.seconds(choices), self._timeline.neighbours(choices)
            shed = np.where(steps <= limit, -self._added_error(choices), 0.0)
            added = link - link[self._rows, choices[self._movable]][:, None]
            worth = shed / (np.maximum(steps - seconds, 0) + np.maximum(added, 0) + 1e-15)
            row, option = np.unravel_index(worth.argmax(), worth.shape)
            if worth[row, option] <= 0:
                return choices
            choices = self._with(choices, row, option)
