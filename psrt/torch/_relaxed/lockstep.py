"""Gradients as a round of the stream, for a pace that has chosen lockstep."""

from typing import Any

import torch

from psrt.torch._c10d.broadcasts import copy_object
from psrt.torch._gradients.gradients import Gradients
from psrt.torch._optim.averager import in_layout_of
from psrt.torch._relaxed.hyperparameters import hyperparameters, plain_numbers
from psrt.torch._relaxed.outer_weights import own_part
from psrt.torch._relaxed.pacer import Step
from psrt.torch._relaxed.parcels import Parcel

Setting = tuple[int, str, int | None]  # a group, a key, and for a tuple such as betas the place in it


def numeric_settings(optimizer: torch.optim.Optimizer) -> list[Setting]:
    """Those that a schedule could change."""
    return [
        (index, key, place)
        for index, group in enumerate(optimizer.param_groups)
        for key in sorted(optimizer.defaults)
        if (value := plain_numbers(group.get(key))) is not None
        for place in (range(len(value)) if isinstance(value, list) else [None])
    ]


def pack_gradients(
    parcel: Parcel,
    parameters: list[torch.Tensor],
    optimizer: torch.optim.Optimizer,
    carried: list[Setting],
    has_step: bool,
) -> None:
    """The shares say who has each gradient, and who has stepped at all. The last signals are the `carried`."""
    for parameter, values in parcel.values():
        if has_step and parameter.grad is not None:
            values.copy_(own_part(parameter.grad).to_dense())
        else:
            values.zero_()
    if has_step:
        parcel.shares.copy_(torch.tensor([*(parameter.grad is not None for parameter in parameters), True]))
        own = ((plain_numbers(optimizer.param_groups[index][key]), place) for index, key, place in carried)
        numbers = [value if place is None else value[place] for value, place in own]
        parcel.signals[len(parcel.signals) - len(numbers) :] = torch.tensor(numbers, dtype=torch.float64, device="cpu")


def apply_gradients(
    parcel: Parcel, parameters: list[torch.Tensor], optimizer: torch.optim.Optimizer, carried: list[Setting], step: Step
) -> None:
    *present, stepped = parcel.shares.tolist()
    if not stepped:
        return
    own, means = [parameter.grad for parameter in parameters], dict(parcel.values())
    groups: list[dict[str, Any]] = [{} for _ in optimizer.param_groups]
    for (index, key, place), value in zip(
        carried, parcel.signals[len(parcel.signals) - len(carried) :].tolist(), strict=True
    ):
        groups[index][key] = value if place is None else [*groups[index].get(key, ()), value]
    try:
        for parameter, is_present in zip(parameters, present, strict=True):
            mean = means[parameter] if parameter in means else own_part(parameter)  # or its shard here is empty
            mean = (mean.div_(stepped) if stepped != 1 else mean).to(parameter.device, parameter.dtype)
            parameter.grad = in_layout_of(parameter, mean) if is_present else None
        with hyperparameters(optimizer, groups), torch.inference_mode(False):
            step()
    finally:
        for parameter, gradient in zip(parameters, own, strict=True):
            parameter.grad = gradient


def share_inner_state(gradients: Gradients, parameters: list[torch.Tensor], optimizer: torch.optim.Optimizer) -> None:
    """Local steps leave each rank with moments of its own, and lockstep needs the same ones everywhere."""
    group = gradients.group
    root = min((rank for rank in group.engine.pacing.ranks if rank in group.members), default=group.engine.rank)
    name = f"{gradients.prefix} (inner state)"
    states = copy_object(lambda: [optimizer.state.get(p) for p in parameters], group, root, name, parameters)
    set_inner_state(parameters, optimizer, states)


def set_inner_state(parameters: list[torch.Tensor], optimizer: torch.optim.Optimizer, states: list[Any]) -> None:
    for parameter, state in zip(parameters, states, strict=True):
        optimizer.state.pop(parameter, None)
        if state is not None:
            optimizer.state[parameter] = state
