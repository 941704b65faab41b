"""A stream, and copies between it and the host through a fixed ring of pinned buffers."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from psrt import _native
from psrt.cuda.device import Buffer, Device, Event, aligned


@dataclass(eq=False)
class _Slot:
    buffer: Buffer
    view: memoryview
    copied: Event | None = None

    def settle(self) -> None:
        if self.copied:
            self.copied.synchronize()
            self.copied = None


class Channel:
    """For one thread. No slot is held while the network is awaited, so the ring's size cannot cause a deadlock."""

    def __init__(self, device: Device, slots: int, slot_bytes: int) -> None:
        self.stream, self._slot_bytes = device.stream(), slot_bytes
        self._ring = collections.deque(_Slot(*device.pinned(slot_bytes)) for _ in range(slots))

    def _next_slot(self) -> _Slot:
        self._ring.rotate(-1)
        self._ring[-1].settle()
        return self._ring[-1]

    def upload(self, items: Sequence[Sequence[memoryview]]) -> list[Buffer]:
        """Joins each item's pieces on the device. They may change once this returns, though the copy is only queued."""
        placed, spans, total = collections.deque[tuple[int, memoryview]](), [], 0
        for pieces in items:
            start = total = aligned(total)
            for piece in pieces:
                placed.append((total, piece))
                total += len(piece)
            spans.append((start, total - start))
        out = self.stream.allocate(total)
        for start in range(0, total, self._slot_bytes):
            slot, length = self._next_slot(), min(self._slot_bytes, total - start)
            while placed and placed[0][0] < start + length:
                at, piece = placed.popleft()
                fits = min(len(piece), start + length - at)
                _native.copy(piece[:fits], slot.view[at - start : at - start + fits])
                if fits < len(piece):
                    placed.appendleft((at + fits, piece[fits:]))
            self.stream.copy(slot.buffer.part(0, length), out.part(start, length))
            slot.copied = self.stream.record()
        return [out.part(*span) for span in spans]

    def download(self, source: Buffer) -> memoryview:
        """Returns once the stream has done all that was queued before."""
        out = np.empty(source.nbytes, np.uint8).data
        under_way: collections.deque[tuple[_Slot, memoryview]] = collections.deque()

        def land() -> None:
            slot, piece = under_way.popleft()
            slot.settle()
            _native.copy(slot.view[: len(piece)], piece)

        for start in range(0, source.nbytes, self._slot_bytes):
            if len(under_way) == len(self._ring):
                land()
            slot, piece = self._next_slot(), out[start : start + self._slot_bytes]
            self.stream.copy(source.part(start, len(piece)), slot.buffer.part(0, len(piece)))
            slot.copied = self.stream.record()
            under_way.append((slot, piece))
        if not under_way:
            self.stream.record().synchronize()
        while under_way:
            land()
        return out
