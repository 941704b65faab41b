"""Python's view of codec state. csrc/core/codec_state.h has the rules."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from psrt import _native
from psrt.compression.arrays import Floats, bytes_of, encoded, floats_of
from psrt.compression.codec import SLOTS

UNKNOWN_SCALE = -1.0  # a loss scale that is taken not to have changed


class DeviceMemory(Protocol):
    """The owner of state that is on a device."""

    def fetch(self, address: int, nbytes: int) -> memoryview:
        """Any thread may call it."""


class Snapshot:
    """Arrays span the whole tensor. Untouched pages cost nothing, so a process pays only for its own chunks."""

    def __init__(self, native: _native.Snapshot) -> None:
        self.native = native

    @classmethod
    def of(cls, arrays: Mapping[str, Floats], scale: float = UNKNOWN_SCALE) -> "Snapshot":
        snapshot = cls(_native.Snapshot(scale))
        for slot, array in arrays.items():
            snapshot.put(slot, array)
        return snapshot

    @property
    def scale(self) -> float:
        return self.native.scale

    @property
    def arrays(self) -> Mapping[str, Floats]:
        """They may be read and changed."""
        self.fetch()
        return {slot: array for slot in SLOTS if (array := self.on_host(slot)) is not None}

    def fetch(self) -> None:
        """Copies GPU state to the host. The next round on the GPU copies it back."""
        for index in range(len(SLOTS)):
            if (away := self.native.on_device(index)) and (memory := self.native.on_host(index)):
                owner, address, nbytes, first = away
                _native.copy(owner.fetch(address, nbytes), memory[4 * first : 4 * first + nbytes])
                self.native.set_on_host(index, memory)

    def on_host(self, slot: str) -> Floats | None:
        """Without fetching anything."""
        memory = self.native.on_host(SLOTS.index(slot))
        return None if memory is None else floats_of(memory)

    def peek_on_device(self, slot: str, pieces: int, length: int) -> Floats | None:
        """Evenly spaced runs of an array that is on a device, and stays there."""
        if not (away := self.native.on_device(SLOTS.index(slot))):
            return None
        owner, address, nbytes, _ = away
        stride = -(-nbytes // 4 // pieces)
        runs = [
            (4 * start, min(4 * min(length, stride), nbytes - 4 * start))
            for start in range(0, nbytes // 4, stride or 1)
        ]
        return np.concatenate(
            [np.empty(0, np.float32), *(floats_of(owner.fetch(address + at, size)) for at, size in runs)]
        )

    def put(self, slot: str, array: Floats) -> None:
        self.native.set_on_host(SLOTS.index(slot), bytes_of(array))


class StateStore:
    """Each tensor's state. A round with a higher step count says that the last was kept; a lower one starts afresh."""

    def __init__(self) -> None:
        self.native = _native.StateStore()

    def __contains__(self, name: str) -> bool:
        return self.native.contains(encoded(name))

    def __bool__(self) -> bool:
        return not self.native.empty

    def kept(self, name: str, step: int) -> Snapshot:
        """What a round of that step would read."""
        return Snapshot(self.native.kept(encoded(name), step))

    def settled(self, name: str, step: int) -> Snapshot:
        """As `kept`, but changes to it last."""
        return Snapshot(self.native.settled(encoded(name), step))

    def replace(self, name: str, step: int, kept: Snapshot) -> None:
        self.native.replace(encoded(name), step, kept.native)

    def forget_all_under(self, prefix: str) -> None:
        self.native.forget_all_under(encoded(prefix))

    def begin(self, name: str, step: int, scale: float, lengths: Mapping[str, int]) -> _native.RoundState:
        """A round reads what was kept, and writes the candidate."""
        return self.native.begin(encoded(name), step, scale, [lengths.get(slot) for slot in SLOTS])
