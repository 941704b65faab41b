"""An optimizer's fp32 copies of 16-bit weights, with which its next step would overwrite a round's result."""

import weakref

import torch

from psrt.torch import _compat


class Masters:
    def __init__(self, optimizers: "list[weakref.ref[torch.optim.Optimizer]]") -> None:
        """The list may grow."""
        self._optimizers, self._keys = optimizers, set[str]()

    def before_moving(self, parameter: torch.Tensor, old: torch.Tensor, new: torch.Tensor) -> None:
        """A master is known by rounding to the weights."""
        for optimizer in filter(None, (each() for each in self._optimizers if old.element_size() == 2)):
            for key, value in optimizer.state.get(parameter, {}).items():
                held = _compat.local_part(value)
                is_alike = torch.is_tensor(held) and (held.dtype, held.shape) == (torch.float32, old.shape)
                if is_alike and (key in self._keys or (old.any() and torch.equal(held.to(old), old))):
                    self._keys.add(key)
                    held.detach().add_((new.to(old.dtype).float() - old.float()).to(held.device))
