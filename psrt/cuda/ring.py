"""A stream, and copies between it and the host through a fixed ring of pinned buffers."""

import collections
from collections.abc import Callable
from dataclasses import dataclass

from psrt import _native
from psrt.cuda.device import Buffer, Device, Event


@dataclass(eq=False, slots=True)
class _Slot:
    buffer: Buffer
    view: memoryview
    copied: Event | None = None

    def settle(self) -> None:
        if self.copied:
            self.copied.synchronize()
            self.copied = None


class PinnedRing:
    """For one thread. No slot is held while the network is awaited, so the ring's size cannot cause a deadlock."""

    def __init__(self, device: Device, slots: int, slot_bytes: int) -> None:
        self.stream, self._slot_bytes = device.stream(), slot_bytes
        self._slots = collections.deque(_Slot(*device.pinned(slot_bytes)) for _ in range(slots))

    def _next_slot(self) -> _Slot:
        self._slots.rotate(-1)
        slot = self._slots[-1]
        slot.settle()
        return slot

    def upload(self, write: Callable[[int, memoryview], None], out: Buffer) -> None:
        """`write` fills a pinned buffer with the bytes from an offset on. The copies are only queued."""
        for start in range(0, out.nbytes, self._slot_bytes):
            slot = self._next_slot()
            piece = slot.view[: out.nbytes - start]
            write(start, piece)
            self.stream.upload(slot.buffer.part(0, len(piece)), out.part(start, len(piece)))
            slot.copied = self.stream.record()

    def download(self, source: Buffer) -> memoryview:
        """Returns once the stream has done all that was queued before."""
        out = _native.new_buffer(source.nbytes)
        under_way: list[tuple[_Slot, memoryview]] = []
        for start in range(0, source.nbytes, self._slot_bytes):
            if len(under_way) == len(self._slots):
                _land(*under_way.pop(0))
            slot, piece = self._next_slot(), out[start : start + self._slot_bytes]
            self.stream.download(source.part(start, len(piece)), slot.buffer.part(0, len(piece)))
            slot.copied = self.stream.record()
            under_way.append((slot, piece))
        if not under_way:
            self.stream.record().synchronize()
        for slot, piece in under_way:
            _land(slot, piece)
        return out


def _land(slot: _Slot, piece: memoryview) -> None:
    slot.settle()
    _native.copy(slot.view[: len(piece)], piece)
