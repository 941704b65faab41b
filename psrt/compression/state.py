"""Codec state in two phases, because a loss scaler may skip a step after its rounds have run."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from psrt.compression.plugin import Floats

UNKNOWN = -1.0


class Units(NamedTuple):
    """What a step's gradients are measured in. One that is unknown is taken not to have changed."""

    rate: float = UNKNOWN  # the learning rate
    scale: float = UNKNOWN

    @property
    def loss_scale(self) -> float:
        return abs(self.scale)


def _ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if numerator >= 0 and denominator > 0 else 1.0


class Away(Protocol):
    """Some of an array's values, in a device's memory."""

    def copy_into(self, array: Floats) -> None: ...


_NO_DEBT = Units(rate=0.0)


class Snapshot:
    """Arrays span the whole tensor. Untouched pages cost nothing, so a process pays only for its own chunks."""

    def __init__(self, arrays: dict[str, Floats] | None = None, units: Units = _NO_DEBT) -> None:
        self.on_host = {} if arrays is None else arrays  # out of date where a slot is away
        self.away: dict[str, Away] = {}
        self.units = units

    @property
    def arrays(self) -> dict[str, Floats]:
        """Brings home what is on a device, so that it may be read and changed. The next round there takes it back."""
        for slot, away in list(self.away.items()):
            away.copy_into(self.on_host[slot])
            self.away.pop(slot, None)
        return self.on_host


class RoundState(NamedTuple):
    """A round reads what was kept, and writes the candidate."""

    kept: Snapshot
    candidate: Snapshot

    @property
    def scale_factor(self) -> float:
        return _ratio(self.candidate.units.scale, self.kept.units.scale)

    @property
    def residual_factor(self) -> float:
        """A residual is owed at the old learning rate and loss scale."""
        return self.scale_factor * _ratio(self.kept.units.rate, self.candidate.units.rate)


@dataclass(eq=False)
class _Entry:
    lineage: str
    step: int
    kept: Snapshot
    candidate: Snapshot | None = None


class StateStore:
    """Each tensor's state. A round with a higher step count says that the last was kept; a lower one starts afresh.

    A server's state belongs to a lineage, which changes when the workers have taken it over or replaced it.
    """

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def __bool__(self) -> bool:
        return bool(self._entries)

    def kept(self, name: str, step: int, lineage: str = "") -> Snapshot:
        """What a round of that step would read."""
        entry = self._entries.get(name)
        if entry is None or entry.lineage != lineage or step < entry.step:
            return Snapshot()
        return entry.candidate if entry.candidate and step != entry.step else entry.kept

    def replace(self, name: str, step: int, kept: Snapshot, lineage: str = "") -> None:
        self._entries[name] = _Entry(lineage, step, kept)

    def forget(self, name: str) -> None:
        self._entries.pop(name, None)

    def settled(self, name: str, step: int, lineage: str = "") -> Snapshot:
        """As `kept`, but changes to it last."""
        kept, entry = self.kept(name, step, lineage), self._entries.get(name)
        if entry is None or entry.lineage != lineage or step < entry.step:
            self.replace(name, step, kept, lineage)
        elif entry.step != step:
            # The old arrays serve as the next candidate's.
            entry.step, entry.candidate, entry.kept = step, entry.kept if entry.candidate else None, kept
        return kept

    def begin(self, name: str, step: int, units: Units, lengths: Mapping[str, int], lineage: str = "") -> RoundState:
        kept, entry = self.settled(name, step, lineage), self._entries[name]
        spare = entry.candidate or Snapshot()
        reused = {slot: array for slot, array in spare.on_host.items() if len(array) == lengths.get(slot)}
        arrays = {slot: reused[slot] if slot in reused else np.zeros(n, np.float32) for slot, n in lengths.items()}
        # A step at a rate of zero pays nothing off, so the debt stays as it was.
        entry.candidate = Snapshot(arrays, Units(units.rate or kept.units.rate, units.scale))
        entry.candidate.away = {slot: away for slot, away in spare.away.items() if slot in reused}
        return RoundState(kept, entry.candidate)
