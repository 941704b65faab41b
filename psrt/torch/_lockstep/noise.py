"""How much noise the codecs have added to each gradient of a step, and the optimizer steps that hear of it."""

import math
import weakref
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy
from torch.optim import SGD, Adam
from torch.optim.optimizer import register_optimizer_step_post_hook

from psrt.compression.noise import Noise, Senders, noise_of, relative_noise
from psrt.torch import _compat
from psrt.torch._c10d.handle import Handle
from psrt.torch._c10d.shares import neighbours_of
from psrt.torch._lockstep.batches import Batch
from psrt.torch._lockstep.second_moment import denoise, steps_as
from psrt.torch._patches.patching import once, undoers
from psrt.torch._replica.table import Table
from psrt.torch._runtime import residents
from psrt.torch._runtime.kept_steps import Counts

_BEFORE_ALL_GRADIENTS = 1 << 40


class Reading:
    """The norms of a batch's noisy gradients, and of their means."""

    def __init__(self, parts: list[torch.Tensor]) -> None:
        self._parts = parts
        self.own = _compat.norms(parts)
        self.means: torch.Tensor | None = None

    def on_arrival(self) -> None:
        """Before anything changes the means."""
        if self._parts:
            self.means, self._parts = _compat.norms(self._parts), []


class _Sent(NamedTuple):
    noise: Noise
    reading: Reading
    place: int


class NoiseMeter:
    def __init__(self, table: Table) -> None:
        self._table, self._is_on = table, table.engine.config.corrects_noise
        self._sent: dict[str, _Sent] = {}  # by name, until an optimizer has stepped it
        self._tally: tuple[list[str], Handle[torch.Tensor]] | None = None
        self._squares: dict[str, float] = {}  # the sums of the ranks' squared norms
        self._senders = Senders(1, 1.0, 1)
        self._seen: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self.has_unknown_optimizer = False  # one that steps a matrix, and is neither Adam nor SGD
        self.is_paused = False  # during a step() that leaves the work for later

    def watch_optimizers(self) -> None:
        _meters.add(self)
        _watch_steps()

    def before_sending(self, batch: Batch, steps: Counts, values: torch.Tensor) -> Reading | None:
        noisy = [(index, noise) for index, noise in batch.noises if steps[index] >= noise.first_step]
        if not (noisy and self._is_on and self._table.crosses_servers):
            return None
        parts = values.detach().split(batch.lengths)
        reading = Reading([parts[index] for index, _ in noisy])
        self._sent |= {batch.specs[i].name: _Sent(noise, reading, place) for place, (i, noise) in enumerate(noisy)}
        return reading

    def share_norms(self, adds_to_earlier_pass: bool) -> None:
        """A rank with the correction off says so, and then all leave it off."""
        table, group = self._table, self._table.group
        if not any(noise_of(rule.codec.spec) for rule in table.choice.rules.rules):
            return
        names = [table.names[parameter] for parameter in table.in_name_order()]
        own = {reading: reading.own.tolist() for reading in {sent.reading for sent in self._sent.values()}}
        norms = (own[sent.reading][sent.place] if sent else 0.0 for sent in map(self._sent.get, names))
        counts = [1, len(neighbours_of(group, group.engine.rank)), adds_to_earlier_pass, not self._is_on]
        tally = torch.tensor([*counts, *(norm * norm for norm in norms)], dtype=torch.float32, device="cpu")
        summing = group.reduce(f"{table.prefix}/(norms)", tally, tally, "sum", priority=_BEFORE_ALL_GRADIENTS)
        self._tally = names, group.start([summing], tally)
        self.watch_optimizers()

    def after_exchange(self) -> None:
        for sent in self._sent.values():
            sent.reading.on_arrival()
        self._count()

    def _count(self) -> None:
        if self._tally:
            (names, tally), self._tally = self._tally, None
            ranks, neighbours, accumulating, off, *squares = tally.wait().tolist()
            self._senders = Senders(int(ranks), neighbours / ranks**2, 1 + self._senders.passes * bool(accumulating))
            self._squares = {} if off else dict(zip(names, squares, strict=True))

    def forget(self) -> None:
        """Other gradients take the place of the last exchange's."""
        self._count()
        self._sent, self._squares = {}, {}

    def note(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer not in self._seen:
            self._seen.add(optimizer)
            passes_steps_on = hasattr(optimizer, "consolidate_state_dict")  # ZeroRedundancyOptimizer
            if not (steps_as(optimizer, Adam) or steps_as(optimizer, SGD) or passes_steps_on):
                own = (p for group in optimizer.param_groups for p in group["params"] if p in self._table.names)
                self.has_unknown_optimizer |= any(not is_lazy(parameter) and parameter.dim() > 1 for parameter in own)

    def correct(self, optimizer: torch.optim.Optimizer) -> None:
        """After its step. Each exchange counts once, since a later step may be on gradients that never travelled."""
        if self.is_paused or not self._sent or residents.is_capturing(self._table.in_name_order()[0].device):
            return
        self._count()
        means = dict[Reading, list[float]]()
        for group in optimizer.param_groups if _has_stepped_adam(optimizer) else ():
            for parameter in () if group["differentiable"] else group["params"]:
                name = self._table.names.get(parameter, "")
                sent = self._sent.pop(name, None) if name in self._squares else None
                if sent is None or sent.reading.means is None or parameter.grad is None:
                    continue
                if sent.reading not in means:
                    means[sent.reading] = sent.reading.means.tolist()
                received, beta2 = means[sent.reading][sent.place] ** 2, float(group["betas"][1])
                if math.isfinite(noise := relative_noise(sent.noise, self._senders, self._squares[name], received)):
                    denoise(parameter.grad, optimizer.state[parameter], beta2, sent.noise.block, noise)


def _has_stepped_adam(optimizer: torch.optim.Optimizer) -> bool:
    """A loss scaler calls a fused optimizer even when it skips the step."""
    return steps_as(optimizer, Adam) and not getattr(optimizer, "found_inf", False)


_meters: "weakref.WeakSet[NoiseMeter]" = weakref.WeakSet()


@_compat.untraced
def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for meter in list(_meters):
        meter.note(optimizer)
        meter.correct(optimizer)


@once
def _watch_steps() -> None:
    undoers.append(register_optimizer_step_post_hook(_after_step).remove)
