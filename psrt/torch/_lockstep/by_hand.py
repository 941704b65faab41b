"""Compresses the gradients that a script reduces with calls of its own. Each call begins with a vote on what it is."""

import array
import itertools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from psrt.compression.noise import Noise, Senders, agreement_of, noise_table, relative_noise
from psrt.compression.rules import applied_spec
from psrt.torch import _compat
from psrt.torch._c10d.collectives import Collective, Group
from psrt.torch._c10d.handle import Handle
from psrt.torch._c10d.shares import machines_of
from psrt.torch._c10d.work import Deferred
from psrt.torch._lockstep.second_moment import Due, has_stepped_adam, lower_after_step
from psrt.torch._replica.choice import Choice
from psrt.torch._runtime.buffers import dtype_name
from psrt.torch._runtime.optimizers import after_steps

_NAMES = 256  # that the calls take in turn


class ByHand:
    def __init__(self, group: Group, choice: Choice) -> None:
        self._group, self._choice, self._calls = group, choice, itertools.count()
        self._starter = ThreadPoolExecutor(1, "psrt-by-hand")  # one, so that the calls keep their order
        self._reduced: set[int] = set()  # the ids of parameters, until their next step
        self._due: Due = {}
        sizes, size = list(map(len, machines_of(group))), len(group.members)
        self._senders = Senders(size, sum(each**2 for each in sizes) / size**2, is_pair=len(sizes) == 2)
        after_steps.add(self._after_step)

    def spec_for(self, tensor: torch.Tensor) -> str:
        codec = self._choice.rules.codec_for("", tensor.numel())
        return applied_spec(codec, dtype_name(tensor), tensor.numel(), self._choice.min_bytes)

    def reduce(self, tensor: torch.Tensor, out: torch.Tensor, op: str, parameter: torch.Tensor | None) -> Deferred:
        """`tensor` is the gradient of `parameter`, if there is one. `out` is it, or this rank's part of it."""
        group, spec, number = self._group, self.spec_for(tensor), next(self._calls)
        name, rows = f"by hand/{number % _NAMES}", None
        if out is not tensor:
            rows = slice(
                group.position * len(tensor) // len(group.members),
                (group.position + 1) * len(tensor) // len(group.members),
            )
        # A second call would add the codec's error to the first's.
        is_fresh = parameter is not None and id(parameter) not in self._reduced
        if parameter is not None:
            self._reduced.add(id(parameter))
            self._due.pop(id(parameter), None)
        energy = float(_compat.norms([tensor.detach()])[0]) ** 2 if is_fresh else 0.0
        vote = group.tally(f"{name} (is a gradient)", array.array("f", [is_fresh, min(energy, 3e38)]), "sum")
        ways = [
            group.reduce(name, tensor, out, op, codec=codec, rows=rows, step=number)
            for codec in ("none", spec)[: 1 + is_fresh]
        ]

        def start() -> Handle[list[torch.Tensor]]:
            gradients, sent = vote.wait()
            if gradients < len(group.members):
                return group.start(ways[:1], [out])
            scale = len(group.members) if op == "sum" else 1
            noting = Collective([], lambda: self._note_noise(parameter, out, spec, sent, scale))
            return group.start([ways[1], *[noting] * (out is tensor and group.engine.config.corrects_noise)], [out])

        return Deferred(self._starter.submit(start))

    def _note_noise(self, parameter: Any, result: torch.Tensor, spec: str, sent: float, scale: int) -> None:
        noise = Noise(*noise_table([spec], [tuple(result.shape)]))
        received = (_compat.norms([result.detach()]).cpu().double().numpy() / scale) ** 2
        share = relative_noise(noise, self._senders, agreement_of(noise, self._senders, np.array([sent]), received))
        if parameter.is_contiguous() and not noise.first_step[0]:
            self._due[id(parameter)] = noise.block[0], share[0]

    def _after_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._due and has_stepped_adam(optimizer):
            lower_after_step(self._group.engine, optimizer, self._due)
        self._reduced.difference_update(id(p) for group in optimizer.param_groups for p in group["params"])
