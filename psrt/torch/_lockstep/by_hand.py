"""Compresses the gradients that a script reduces with calls of its own. Each call begins with a vote on what it is."""

import array
import itertools
import math
import weakref
from collections.abc import Iterable

import numpy as np
import torch

from psrt.compression.noise import Senders, agreement_of, is_noisy, noise_at, noise_table, relative_noise
from psrt.compression.rules import applied_spec
from psrt.torch import _compat
from psrt.torch._c10d.collectives import Group
from psrt.torch._c10d.shares import machines_of
from psrt.torch._c10d.work import Work
from psrt.torch._lockstep.second_moment import Due, has_stepped_adam, lower_after_step
from psrt.torch._replica.choice import Choice
from psrt.torch._runtime.buffers import dtype_name
from psrt.torch._runtime.optimizers import after_steps

Form = tuple[torch.dtype, tuple[int, ...]]


def form_of(tensor: torch.Tensor) -> Form:
    return tensor.dtype, tuple(tensor.shape)


def _energy(tensor: torch.Tensor) -> float:
    return float(_compat.norms([tensor.detach()])[0]) ** 2


class ByHand:
    def __init__(self, group: Group, choice: Choice) -> None:
        self.group, self._choice, self._calls = group, choice, itertools.count()
        self.specs: dict[Form, str] = {}
        self._reduced: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()  # until a step
        self._due: Due = {}
        sizes, size = list(map(len, machines_of(group))), len(group.members)
        self._senders = Senders(size, sum(each**2 for each in sizes) / size**2, is_pair=len(sizes) == 2)
        after_steps.add(self._after_step)

    def fit(self, forms: Iterable[Form]) -> None:
        """To those of the trained parameters."""
        tensors = [("", torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)) for dtype, shape in forms]
        choice = self._choice.fitted_to(tensors)
        for _, tensor in tensors:
            codec, least = (
                choice.rules.codec_for("", tensor.numel()),
                choice.min_bytes if tensor.dim() > 1 else math.inf,
            )
            self.specs[form_of(tensor)] = applied_spec(codec, dtype_name(tensor), tensor.numel(), least)

    def reduce(self, tensor: torch.Tensor, out: torch.Tensor, op: str, parameter: torch.Tensor | None) -> Work:
        """`tensor` is the gradient of `parameter`, if there is one. `out` is it, or this rank's part of it.

        It blocks, since a script may count on NCCL's order, and wait only for its last call.
        """
        group, size, number = self.group, len(self.group.members), next(self._calls)
        # A second call would add the codec's error to the first's.
        is_fresh = parameter is not None and id(parameter) not in self._reduced
        if parameter is not None:
            self._reduced[id(parameter)] = parameter
            self._due.pop(id(parameter), None)
        own = array.array("f", [is_fresh, min(_energy(tensor), 3e38) if is_fresh else 0])
        gradients, sent = group.tally("by hand/(is a gradient)", own, "sum").wait()
        spec, height = self.specs[form_of(tensor)] if gradients == size else "none", len(tensor) // size
        rows = None if out is tensor else slice(group.position * height, (group.position + 1) * height)
        reduction = group.reduce(f"by hand/{list(tensor.shape)}", tensor, out, op, codec=spec, rows=rows, step=number)
        (handle := group.start([reduction], [out])).wait()
        if is_noisy(spec) and out is tensor and parameter is not None and parameter.is_contiguous():
            noise = noise_at(noise_table([spec], [tuple(out.shape)]), np.array([number]))
            received = np.array([_energy(out) / (size**2 if op == "sum" else 1)])
            share = relative_noise(noise, self._senders, agreement_of(noise, self._senders, np.array([sent]), received))
            self._due[id(parameter)] = noise.block[0], share[0] * group.engine.config.corrects_noise
        return Work(handle)

    def _after_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._due and has_stepped_adam(optimizer):
            lower_after_step(self.group.engine, optimizer, self._due)
        for parameter in (p for group in optimizer.param_groups for p in group["params"]):
            self._reduced.pop(id(parameter), None)
