"""Takes a codec's noise out of Adam's second moment, where it would shorten the steps."""

import inspect
from typing import Any

import torch

from psrt import _native
from psrt.torch import _compat
from psrt.torch._runtime.buffers import bytes_of, in_memory_order, is_plain

# An element keeps at least 15% of the noise in its block, which bounds how much longer its steps become.
_FLOOR = 0.15 / 0.85


def steps_as(optimizer: torch.optim.Optimizer, kind: type[torch.optim.Optimizer]) -> bool:
    """A subclass with a step of its own may mean something else by the same state."""
    plain_class = getattr(optimizer, "_plain_class", type(optimizer))
    return inspect.unwrap(plain_class.step) is inspect.unwrap(kind.step)


def denoise(gradient: torch.Tensor, state: dict[str, Any], beta2: float, block: int, noise: float) -> None:
    """After a step with `gradient`, in which the codec's noise had `noise` times the energy of the true one."""
    gradient, moment = (_compat.local_part(tensor).detach() for tensor in (gradient, state["exp_avg_sq"]))
    if gradient.stride() != moment.stride():
        gradient = torch.empty_like(moment).copy_(gradient)
    gradient, moment = in_memory_order(gradient), in_memory_order(moment)
    shares = (1 - beta2) * noise / (1 + noise), _FLOOR * noise
    if is_plain(moment) and moment.dtype == gradient.dtype == torch.float32:
        _native.denoise(bytes_of(gradient), bytes_of(moment), block, *shares)
    elif moment.is_contiguous():
        denoise_with_torch(gradient, moment, block, *shares)


def denoise_with_torch(gradient: torch.Tensor, moment: torch.Tensor, block: int, noise: float, floor: float) -> None:
    """`noise` is a share of each block's mean square, and `floor` one of its mean moment. Zeros have had no noise."""
    length, wide = moment.numel() // block * block, torch.promote_types(moment.dtype, torch.float32)
    gradient, moment = (tensor.view(-1)[:length].view(-1, block) for tensor in (gradient, moment))
    added = (
        torch.linalg.vector_norm(_compat.aligned(gradient.to(wide)), dim=1, keepdim=True).square_().mul_(noise / block)
    )
    room = torch.sub(moment, moment.mean(1, keepdim=True, dtype=wide), alpha=floor).clamp_(min=0)
    moment.sub_(room.clamp_(max=added).mul_(gradient != 0))
