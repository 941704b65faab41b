"""Tables of which a step touches so little that `sparse`, an exact codec, is the smallest."""

import dataclasses
from collections.abc import Mapping

import torch

from psrt.compression.layout import layout_of
from psrt.planner.profile import Gradient, Profile
from psrt.torch._replica.table import Table
from psrt.torch._tuning.survey import Survey

SPARSE = "sparse"
_RUN = 64  # the elements that it sends or skips together


def _bytes_in_use(parameter: torch.Tensor) -> int:
    """0 where that says nothing of later steps."""
    gradient = parameter.grad
    if gradient is None or gradient.dim() != 2 or gradient.is_sparse or not gradient.is_contiguous():
        return 0
    runs = gradient.view(-1)[: gradient.numel() // _RUN * _RUN].view(-1, _RUN)
    return 4 * _RUN * int(runs.any(1).sum())


def sparse_bytes(table: Table, survey: Survey, strongest: str) -> dict[str, int]:
    """By name, the most that each sends in this step, for those on which that beats the `strongest` lossy codec."""
    if table.shard:
        return {}
    parameters, found = table.in_name_order(), {}
    in_use = survey.reduce("bytes in use", list(map(_bytes_in_use, parameters)), "sum")
    for parameter, nbytes in zip(parameters, in_use.tolist(), strict=True):
        if nbytes and not parameter.is_complex():
            _, dtype, shape, *_ = table.tensor(parameter)
            total = int(nbytes) + parameter.numel() // (8 * _RUN)
            if total <= layout_of(dtype, shape, "mean", strongest).total_bytes:
                found[table.own_name(parameter)] = total
    return found


def as_sent(profile: Profile, sparse: Mapping[str, int]) -> Profile:
    """Each becomes a vector of its bytes, which the planner leaves exact."""
    tensors = (Gradient(t.name, (sparse[t.name] // 4,), t.ready) if t.name in sparse else t for t in profile.tensors)
    return dataclasses.replace(profile, tensors=tuple(tensors))
