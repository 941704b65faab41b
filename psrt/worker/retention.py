"""The results that a worker keeps until their server says that every machine has them."""

import collections
from collections.abc import Iterator
from typing import NamedTuple

from psrt.compression.layout import Layout
from psrt.protocol import wire
from psrt.protocol.messages import Held, Result, Span
from psrt.worker.placement import Placement


class Kept(NamedTuple):
    packed: bytes
    step: int
    layout: Layout
    span: Span
    payload: memoryview

    def by_server(self, placement: Placement) -> Iterator[tuple[int, "Kept"]]:
        span, layout, owner = self.span, self.layout, wire.unpack_tensor(self.packed).owner
        for server, first, end in placement.stripes(owner, layout.chunks, layout.placement_bytes):
            first, end = max(first, span.first), min(end, span.end)
            if first < end:
                part = layout.down.cut(self.payload, span.first, first, end)
                yield (
                    server,
                    self._replace(span=span._replace(first=first, end=end, payload_bytes=len(part)), payload=part),
                )


class Retention:
    """Of one server in one epoch."""

    def __init__(self) -> None:
        self.inherited: list[Kept] = []  # from earlier epochs, until this server has passed them on
        self._kept: collections.deque[tuple[int, list[Kept]]] = collections.deque()
        self.received = 0  # results, without a gap
        self._beyond_gap: set[int] = set()
        self._resumption: Result | None = None

    def __bool__(self) -> bool:
        return bool(self._kept or self.inherited)

    def everything(self) -> list[Kept]:
        return [*self.inherited, *(kept for _, of_result in self._kept for kept in of_result)]

    def held_messages(self, epoch: int) -> list[tuple[Held, memoryview]]:
        return [
            (Held(epoch, n, kept.packed, kept.step, kept.span), kept.payload) for n, kept in enumerate(self.inherited)
        ]

    def is_new(self, result: Result) -> bool:
        return result.number > self.received and result.number not in self._beyond_gap

    def keep(self, result: Result, kept: list[Kept]) -> bool:
        """True when this ends the recovery: the server has resumed, and all that it sent before has arrived."""
        self._beyond_gap.add(result.number)
        while self.received + 1 in self._beyond_gap:
            self.received += 1
            self._beyond_gap.remove(self.received)
        if result.resumes:
            self._resumption, kept, self.inherited = result, self.inherited, []
        self.release(result.stable)
        self._kept.append((result.serial, kept))
        resumed = self._resumption is not None and self._resumption.number <= self.received
        if resumed:
            self._resumption = None
        return resumed

    def release(self, stable: int) -> None:
        while self._kept and self._kept[0][0] < stable:
            self._kept.popleft()
