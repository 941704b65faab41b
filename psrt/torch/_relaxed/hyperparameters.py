"""Applying a round with the hyperparameters that it carries."""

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


def _in_form_of(own: Any, value: Any) -> Any:
    if isinstance(own, tuple | list):
        return tuple(map(_in_form_of, own, value))
    return torch.full_like(own, value) if isinstance(own, torch.Tensor) else value


@contextmanager
def hyperparameters(optimizer: torch.optim.Optimizer, of_round: list[dict[str, Any]]) -> Iterator[None]:
    """Each rank's schedule has advanced by its own steps, so replicas would drift apart on their own values."""
    replaced = [
        (group, key, group[key], _in_form_of(group[key], value))
        for group, values in zip(optimizer.param_groups, of_round, strict=True)
        for key, value in values.items()
        if value is not None and key in group and value != plain_numbers(group[key])
    ]
    for group, key, _, value in replaced:
        group[key] = value
    try:
        yield
    finally:
        for group, key, own, _ in replaced:
            group[key] = own
