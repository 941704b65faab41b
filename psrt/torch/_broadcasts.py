"""Copying one rank's state to all."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from psrt.torch import _session
from psrt.torch._collectives import Group


def _everyone_and(root_rank: int) -> tuple[Group, int]:
    engine = _session.current().engine
    root = operator.index(root_rank)
    if not 0 <= root < engine.size:
        raise ValueError(f"root_rank is {root}, but the ranks run from 0 to {engine.size - 1}")
    return Group.everyone(engine), root


def broadcast_parameters(params: Mapping[str, Any] | Iterable[Any], root_rank: int, prefix: str = "Parameter.") -> None:
    """Overwrites tensors with the root's, all in one exchange.

    `params` is a `state_dict()`, or any iterable of tensors or of (name, tensor) pairs.
    """
    group, root = _everyone_and(root_rank)
    if isinstance(params, torch.Tensor):
        params = [params]
    if not isinstance(params, Iterable):
        raise TypeError(f"params must be a state_dict(), tensors, or (name, tensor) pairs, not {type(params).__name__}")
    plans = []
    for index, entry in enumerate(params.items() if isinstance(params, Mapping) else params):
        name, tensor = entry if isinstance(entry, tuple | list) else (index, entry)
        # A state_dict may also hold a module's extra state, which cannot be overwritten in place.
        if isinstance(tensor, torch.Tensor) or not isinstance(params, Mapping):
            plans.append(group.broadcast(f"{prefix}{name}", tensor, root))
    group.start(plans, None).wait()
