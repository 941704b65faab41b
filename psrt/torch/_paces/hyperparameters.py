"""Applying a round with the hyperparameters that it carries."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def plain_numbers(value: Any) -> Any:
    """A hyperparameter that a schedule could change, as JSON can hold it; else None."""
    if isinstance(value, tuple | list):
        items = [plain_numbers(item) for item in value if not isinstance(item, tuple | list)]
        return items if len(items) == len(value) and None not in items else None
    if isinstance(value, torch.Tensor | np.number | np.ndarray):
        return value.item() if value.ndim == 0 or value.shape == (1,) else None
    return value if isinstance(value, int | float) and not isinstance(value, bool) else None


def in_form_of(own: Any, value: Any) -> Any:
    if isinstance(own, tuple | list):
        return tuple(map(in_form_of, own, value))
    if isinstance(own, torch.Tensor):
        return torch.full_like(own, value)
    return int(value) if isinstance(own, int) and value == int(value) else value


class Hyperparameters:
    """Each rank's schedule has advanced by its own steps, so replicas would drift apart on their own values."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        groups = enumerate(optimizer.param_groups)
        values = {(i, key): plain_numbers(group.get(key)) for i, group in groups for key in sorted(optimizer.defaults)}
        self._sizes = {place: np.size(value) for place, value in values.items() if value is not None}
        self._running: set[tuple[int, str]] = set()  # numbers that the step itself keeps up
        self.length = 4 * sum(self._sizes.values())

    def _own(self, place: tuple[int, str]) -> Any:
        return plain_numbers(self._optimizer.param_groups[place[0]][place[1]])

    def ballot(self, seniority: int) -> torch.Tensor:
        """The maximum of the ranks' holds the values of the most senior, 16 bits in each number."""
        values = np.concatenate([np.empty(0), *(np.array(self._own(place), float).ravel() for place in self._sizes)])
        return torch.from_numpy(values.view(np.uint16).astype(np.int64) | seniority << 16)

    @contextmanager
    def of_round(self, tally: torch.Tensor) -> Iterator[None]:
        numbers = iter(tally.numpy().astype(np.uint16).view(float).tolist())
        groups = self._optimizer.param_groups
        replaced = {}
        for (index, key), size in self._sizes.items():
            own, values = groups[index][key], list(itertools.islice(numbers, size))
            value = values if isinstance(own, tuple | list) else values[0]
            if (index, key) not in self._running and value != plain_numbers(own) and not np.isnan(values).any():
                replaced[index, key], groups[index][key] = own, in_form_of(own, value)
        before = {place: self._own(place) for place in self._sizes}
        try:
            yield
        finally:
            self._running.update(place for place, value in before.items() if self._own(place) != value)
            for index, key in replaced.keys() - self._running:
                groups[index][key] = replaced[index, key]
