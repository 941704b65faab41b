"""Takes a codec's noise out of Adam's second moment, where it would shorten the steps."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from psrt import _native
from psrt.cuda import second_moment
from psrt.cuda.pipeline import KINDS
from psrt.torch import _compat
from psrt.torch._runtime import residents
from psrt.torch._runtime.buffers import in_memory_order
from psrt.torch._runtime.optimizers import steps_as
from psrt.worker.engine import Engine

# An element keeps at least 15% of the noise in its block, which bounds how much longer its steps become.
_FLOOR = 0.15 / 0.85

Due = dict[int, tuple[float, float]]  # by a parameter's id, until it is stepped: block and noise


class Lowering(NamedTuple):
    """Of a moment's whole blocks, in memory order. Zeros in the gradient have had no noise, and are left alone."""

    gradient: torch.Tensor
    moment: torch.Tensor
    block: int
    noise: float  # a share of the sum of a block's squared gradients
    floor: float  # and of the sum of its moments

    @property
    def length(self) -> int:
        return self.moment.numel() // self.block * self.block

    def fields(self) -> tuple[int, int, int, int, float, float]:
        return self.gradient.data_ptr(), self.moment.data_ptr(), self.length, self.block, self.noise, self.floor


def lowering(gradient: torch.Tensor, moment: torch.Tensor, beta2: float, block: int, noise: float) -> Lowering:
    """After a step with `gradient`, in which the codec's noise had `noise` times the energy of the true one."""
    gradient, moment = _compat.local_part(gradient), _compat.local_part(moment)
    if gradient.dtype != moment.dtype or gradient.stride() != moment.stride():
        gradient = torch.empty_like(moment).copy_(gradient.detach())
    gradient, moment = in_memory_order(gradient), in_memory_order(moment)
    return Lowering(gradient, moment, block, (1 - beta2) * noise / (1 + noise) / block, _FLOOR * noise / block)


def has_stepped_adam(optimizer: torch.optim.Optimizer) -> bool:
    """A loss scaler calls a fused optimizer even when it skips the step."""
    return steps_as(optimizer, torch.optim.Adam) and not getattr(optimizer, "found_inf", False)


def lower_after_step(engine: Engine, optimizer: torch.optim.Optimizer, due: Due) -> None:
    lowerings = []
    for group in optimizer.param_groups:
        beta2 = float(group["betas"][1])
        for parameter in () if group["differentiable"] else group["params"]:
            block, noise = due.pop(id(parameter), (0, 0))
            if noise > 0 and parameter.grad is not None:
                moment = optimizer.state[parameter]["exp_avg_sq"]
                lowerings.append(lowering(parameter.grad, moment, beta2, int(block), noise))
    lower_all(engine, lowerings)


def lower_all(engine: Engine, lowerings: Iterable[Lowering]) -> None:
    """The three ways give the same bits, so ranks may differ in which they take."""
    alike: dict[tuple[torch.device, torch.dtype], list[Lowering]] = {}
    for one in lowerings:
        if one.moment.is_contiguous():
            alike.setdefault((one.moment.device, one.moment.dtype), []).append(one)
    for (place, dtype), group in alike.items():
        accelerator = residents.accelerator_for(engine, place)
        if accelerator and dtype in KINDS and accelerator.kernels.allows(frozenset()):
            accelerator.pipeline.run_in_turn(second_moment.program(KINDS[dtype], map(Lowering.fields, group)))
        elif place.type == "cpu" and dtype == torch.float32:
            _native.denoise(list(map(Lowering.fields, group)))
        else:
            for one in group:
                lower_with_torch(one)


def _sum_in_pairs(blocks: torch.Tensor) -> torch.Tensor:
    """In the kernels' order."""
    terms = blocks.unflatten(-1, (-1, 8))
    while terms.shape[-2] > 1:
        terms = terms[..., 0::2, :] + terms[..., 1::2, :]
    while terms.shape[-1] > 1:
        terms = terms[..., 0::2] + terms[..., 1::2]
    return terms.squeeze(-1)


def lower_with_torch(task: Lowering) -> None:
    stored, gradient = (
        t.detach().view(-1)[: task.length].unflatten(0, (-1, task.block)) for t in (task.moment, task.gradient)
    )
    gradient, moment = (t.to(torch.promote_types(t.dtype, torch.float32)) for t in (gradient, stored))
    squares, moments = _sum_in_pairs(torch.stack([gradient * gradient, moment]))
    room, noise = moment - moments * task.floor, squares * task.noise
    changes = (room > 0) & (gradient.abs() > 0)
    stored.copy_(torch.where(changes, moment - torch.where(room > noise, noise, room), moment))
