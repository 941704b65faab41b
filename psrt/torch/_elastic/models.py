"""Leaving out of a model's `state_dict()` what its receivers have already."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from psrt.torch import _compat
from psrt.torch._replica.copies import fingerprints
from psrt.torch._replica.digests import is_digestible

Marks = dict[tuple[str, str], tuple[Any, ...]]  # by member and key


class _AsItIs:
    """Stands for a tensor that the receiver keeps."""


def _tensors_in(members: Mapping[str, Any]) -> dict[tuple[str, str], torch.Tensor]:
    modules = ((name, member) for name, member in members.items() if isinstance(member, torch.nn.Module))
    entries = (((name, key), value) for name, module in modules for key, value in module.state_dict().items())
    return {place: value for place, value in entries if isinstance(value, torch.Tensor) and is_digestible(value)}


def marks_of(members: Mapping[str, Any]) -> Marks:
    tensors = _tensors_in(members)
    found = zip(tensors.items(), fingerprints(list(tensors.values())), strict=True)
    return {place: (digest, str(tensor.dtype), tuple(tensor.shape)) for (place, tensor), digest in found}


def leave_out(
    state: dict[str, Any], members: Mapping[str, Any], of_receivers: Sequence[Marks], sent_otherwise: Collection[int]
) -> None:
    """`sent_otherwise` holds addresses."""
    for (name, key), mark in marks_of(members).items():
        is_sent = _compat.local_part(state[name][key]).data_ptr() in sent_otherwise
        if all((name, key) in marks and (is_sent or marks[name, key] == mark) for marks in of_receivers):
            state[name][key] = _AsItIs()


def fill_in(state: dict[str, Any], members: Mapping[str, Any]) -> None:
    for (name, key), own in _tensors_in(members).items():
        if isinstance(state.get(name), dict) and isinstance(state[name].get(key), _AsItIs):
            state[name][key] = own
