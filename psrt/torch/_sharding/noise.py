"""The codec's noise in a shard's gradient. Its owner decodes what each machine sent, and so knows each one's norm."""

import math
from collections.abc import Sequence

import torch

from psrt.compression.noise import Noise, Numbers
from psrt.torch import _compat
from psrt.torch._lockstep.second_moment import Due, has_stepped_adam, lower_after_step
from psrt.torch._replica.table import Table
from psrt.torch._runtime.optimizers import after_steps


class ShardNoise:
    def __init__(self, table: Table) -> None:
        self._engine, self.is_on = table.engine, table.engine.config.corrects_noise
        # By parameter, of the passes in its gradient: the noise's energy, the codec's block, and its relative noise.
        self._added: dict[torch.Tensor, tuple[float, float, float]] = {}
        self._due: Due = {}
        after_steps.add(self._correct)

    def before_adding(self, parameters: Sequence[torch.Tensor]) -> None:
        for parameter in parameters if self._added else ():
            if parameter.grad is None:
                self._added.pop(parameter, None)

    def add(self, parameters: Sequence[torch.Tensor], noise: Noise, decoded_energy: Numbers) -> None:
        energies = decoded_energy * noise.up / (1 + noise.up)
        for parameter, energy, *codec in zip(parameters, energies, noise.block, noise.up, strict=True):
            earlier, *_ = self._added.pop(parameter, (0.0,))
            if 0 < energy < math.inf:
                self._added[parameter] = earlier + energy, *codec

    def after_backward(self) -> None:
        """Before anything scales the gradients."""
        gradients = {p: _compat.local_part(p.grad) for p in self._added if p.grad is not None}
        norms = _compat.norms(list(gradients.values())).tolist() if gradients else []
        self._due = {}
        for parameter, norm in zip(gradients, norms, strict=True):
            energy, block, most = self._added[parameter]
            if 0 < norm < math.inf:
                self._due[id(parameter)] = block, energy / max(norm**2 - energy, energy / most)

    def _correct(self, optimizer: torch.optim.Optimizer) -> None:
        if self._due and has_stepped_adam(optimizer):
            lower_after_step(self._engine, optimizer, self._due)
        for group in optimizer.param_groups if self._added else ():
            for parameter in group["params"]:
                self._added.pop(parameter, None)
