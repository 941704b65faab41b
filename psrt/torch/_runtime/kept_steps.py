"""How many of each tensor's steps the optimizer kept."""

import threading
from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

Counts = NDArray[np.int64]


class KeptSteps:
    """In one array, so that a bucket's are read and raised at once, by their slots."""

    def __init__(self) -> None:
        self._slots: dict[str, int] = {}
        self._counts: Counts = np.zeros(64, np.int64)
        self._lock = threading.RLock()  # a signal's handler may save a checkpoint

    def slot(self, name: str) -> int:
        with self._lock:
            slot = self._slots.setdefault(name, len(self._slots))
            if slot == len(self._counts):
                self._counts = np.pad(self._counts, (0, slot))
            return slot

    def slots(self, names: Iterable[str]) -> Counts:
        return np.array([self.slot(name) for name in names], np.int64)

    def at(self, slots: Counts) -> Counts:
        return self._counts[slots]

    def raise_to(self, slots: Counts | int, counts: Counts | int) -> None:
        with self._lock:
            self._counts[slots] = np.maximum(self._counts[slots], counts)

    def take_back(self, names: Iterable[str], sent: Iterable[tuple[Counts, Counts] | tuple[int, int]]) -> None:
        """These names return to the counts that they were `sent` with, by slot."""
        wanted = self.slots(names)
        with self._lock:
            for slots, counts in sent:
                chosen = np.isin(slots, wanted)
                self._counts[np.asarray(slots)[chosen]] = np.asarray(counts)[chosen]

    def __getitem__(self, name: str) -> int:
        slot = self.slot(name)
        return int(self._counts[slot])

    def __setitem__(self, name: str, count: int) -> None:
        slot = self.slot(name)
        self._counts[slot] = count

    def by_name(self) -> dict[str, int]:
        return {name: count for name in self._slots if (count := self[name])}

    def catch_up(self, counts: Mapping[str, int]) -> None:
        for name, count in counts.items():
            self.raise_to(self.slot(name), count)

    def clear(self) -> None:
        self._counts[:] = 0
