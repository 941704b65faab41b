"""How much noise the codecs have added to each gradient of a step, and the optimizer steps that hear of it."""

import array

import numpy as np
import torch

from psrt.compression.noise import Noise, Numbers, Senders, agreement_of, is_noisy, noise_at, relative_noise
from psrt.torch._c10d.handle import Handle
from psrt.torch._c10d.shares import machines_of, neighbours_of
from psrt.torch._lockstep.batches import Batch
from psrt.torch._lockstep.norms import BufferNorms
from psrt.torch._lockstep.second_moment import Due, has_stepped_adam, lower_after_step
from psrt.torch._replica.table import Table
from psrt.torch._runtime import residents
from psrt.torch._runtime.kept_steps import Counts
from psrt.torch._runtime.optimizers import after_steps


class Reading:
    """The norms of a batch's gradients, and of their means."""

    def __init__(self, batch: Batch, steps: Counts, values: torch.Tensor) -> None:
        self.batch, self.steps, self.own = batch, steps, BufferNorms(values, batch.lengths)
        self._values: torch.Tensor | None = values
        self.means: BufferNorms | None = None
        self.is_taken = False

    def on_arrival(self) -> None:
        """Before anything changes the means."""
        if self._values is not None:
            self.means, self._values = BufferNorms(self._values, self.batch.lengths), None


class NoiseMeter:
    def __init__(self, table: Table) -> None:
        self._table, self._is_on = table, table.engine.config.corrects_noise
        self._slots: Counts = np.zeros(0, np.int64)  # of all tensors, in the order of their names
        self._readings: list[Reading] = []
        self._tally: Handle[list[float]] | None = None
        self._sent: Numbers | None = None  # by slot: the sum of the ranks' squared norms
        self._senders = Senders(1, 1.0, False)
        self._due: Due = {}
        self.is_paused = False  # during a step() that leaves the work for later

    def before_sending(self, batch: Batch, steps: Counts, values: torch.Tensor, is_surveyed: bool) -> Reading | None:
        is_wanted = is_surveyed or (batch.is_noisy and (self._is_on or self._table.choice.goal))
        if not (is_wanted and batch.is_real and self._table.crosses_servers):
            return None
        self._readings.append(Reading(batch, steps, values))
        return self._readings[-1]

    def share_norms(self, adds_to_earlier_pass: bool) -> None:
        """A rank with the correction off says so, and then all leave it off."""
        if any(is_noisy(rule.codec.spec) for rule in self._table.choice.rules.rules):
            self._tally = self._sum_norms("norms", adds_to_earlier_pass, not self._is_on)
            after_steps.add(self.correct)

    def _sum_norms(self, purpose: str, *flags: bool) -> Handle[list[float]]:
        table, group = self._table, self._table.group
        if len(self._slots) != len(table.names):
            self._slots = table.kept_steps.slots(map(table.names.__getitem__, table.in_name_order()))
        own = np.zeros(1 + self._slots.max(), np.float32)
        if self._readings:
            with np.errstate(over="ignore"):
                own[_slots_of(self._readings)] = BufferNorms.read([reading.own for reading in self._readings])
        counts = [1, len(neighbours_of(group, group.engine.rank)), *flags]
        return group.tally(f"{table.prefix}/({purpose})", array.array("f", counts + own[self._slots].tolist()), "sum")

    def _read(self, tally: Handle[list[float]]) -> tuple[Senders, list[float], Numbers]:
        """Also the flags' sums, and those of the squared norms by slot."""
        numbers, sent = tally.wait(), np.zeros(1 + self._slots.max())
        (ranks, neighbours, *flags), sent[self._slots] = numbers[: -len(self._slots)], numbers[-len(self._slots) :]
        is_pair = len(machines_of(self._table.group)) == 2 and neighbours < ranks**2
        return Senders(int(ranks), neighbours / ranks**2, is_pair), flags, sent

    def after_exchange(self) -> None:
        for reading in self._readings:
            reading.on_arrival()
        if self._readings:  # now, while a GPU is idle anyway
            BufferNorms.read([reading.means for reading in self._readings if reading.means])
        self._count()

    def _count(self) -> None:
        if self._tally:
            tally, self._tally = self._tally, None
            senders, (accumulating, off), sent = self._read(tally)
            self._senders = senders._replace(passes=1 + self._senders.passes * bool(accumulating))
            self._sent = None if off else sent

    def agreements(self) -> dict[str, float]:
        """Every rank calls it straight after an exchange. By name, for those that were read."""
        (senders, _, sent), readings = self._read(self._sum_norms("agreement")), self._readings
        prefix = f"{self._table.prefix}/"
        names = [tensor.name.removeprefix(prefix) for reading in readings for tensor in reading.batch.specs]
        found = _agreement(readings, senders, sent)[1].tolist() if readings else []
        return {name: agreement for name, agreement in zip(names, found, strict=True) if agreement >= 0}

    def forget(self) -> None:
        """Other gradients take the place of the last exchange's."""
        self._count()
        self._readings, self._due, self._sent = [], {}, None

    def correct(self, optimizer: torch.optim.Optimizer) -> None:
        """After its step. Each exchange counts once, since a later step may be on gradients that never travelled."""
        if self.is_paused or not self._readings:
            return
        if not residents.is_capturing(self._table.in_name_order()[0].device):
            self._count()
            if has_stepped_adam(optimizer):
                self._take_arrived()
                lower_after_step(self._table.engine, optimizer, self._due)

    def _take_arrived(self) -> None:
        arrived = [reading for reading in self._readings if reading.means and not reading.is_taken]
        for reading in arrived:
            reading.is_taken = True
        if arrived and self._sent is not None:
            noise, agreement = _agreement(arrived, self._senders, self._sent)
            shares = relative_noise(noise, self._senders, agreement)
            ids = [number for reading in arrived for number in reading.batch.ids]
            self._due.update(zip(ids, zip(noise.block.tolist(), shares.tolist(), strict=True), strict=True))


def _slots_of(readings: list[Reading]) -> Counts:
    return np.concatenate([reading.batch.slots for reading in readings])


def _agreement(readings: list[Reading], senders: Senders, sent: Numbers) -> tuple[Noise, Numbers]:
    """Of readings whose means have arrived."""
    table = np.concatenate([reading.batch.noise for reading in readings], axis=1)
    noise = noise_at(table, np.concatenate([reading.steps for reading in readings]))
    received = BufferNorms.read([reading.means for reading in readings if reading.means])
    return noise, agreement_of(noise, senders, sent[_slots_of(readings)], received)
