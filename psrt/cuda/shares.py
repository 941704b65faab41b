"""One rank's share of a round on the device, and the payloads that the courier carries for it."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from psrt import _native
from psrt.compression.arrays import bytes_of
from psrt.compression.streams import EVERYONE
from psrt.cuda import jobs
from psrt.cuda.channel import Channel
from psrt.cuda.device import Buffer, Event, aligned
from psrt.cuda.jobs import DENSE, Job
from psrt.worker.operation import Operation
from psrt.worker.placement import local_elements, local_share
from psrt.worker.resident import Seat
from psrt.worker.transfer import Transfer

if TYPE_CHECKING:
    from psrt.cuda.rounds import Rounds

ALONE = Seat(0, 1, 0, False)


class DeviceTensor(NamedTuple):
    rounds: "Rounds"
    dtype: str
    source: Buffer
    target: Buffer
    ready: Event  # follows the source's last write, and any earlier use of the target's memory
    factor: float = 1.0

    def scaled(self, factor: float) -> "DeviceTensor":
        return self._replace(factor=factor)

    @property
    def item_bytes(self) -> int:
        return DENSE[self.dtype].payload_bytes(1)

    def part(self, buffer: Buffer, elements: slice) -> Buffer:
        return buffer.part(elements.start * self.item_bytes, (elements.stop - elements.start) * self.item_bytes)


class Share:
    """Holds what other threads need of the operation, which forgets its memory if the job fails."""

    def __init__(self, operation: Operation, seat: Seat = ALONE) -> None:
        assert isinstance(operation.resident, DeviceTensor)
        self.operation, self.seat, self.tensor, self.layout = operation, seat, operation.resident, operation.layout
        self.chunks = local_share(operation.tensor.name, self.layout, seat.position, seat.members)
        self.run, self.elements = operation.run(*self.chunks), self.elements_of(seat.position)

    def elements_of(self, member: int) -> slice:
        return local_elements(self.operation.tensor.name, self.layout.length, member, self.seat.members)

    @property
    def target(self) -> Buffer:
        return self.tensor.part(self.tensor.target, self.elements)

    def job(self, channel: Channel, sender: int, *head: Any, **fields: Any) -> Job:
        """With all that the round decides."""
        run, layout = self.run, self.layout
        job = Job(*head, **fields)
        return job._replace(
            first=self.elements.start,
            stream=layout.stream(run, sender),
            shared_stream=layout.stream(run, EVERYONE),
            loss_scale=run.loss_scale,
            ranges=None if run.ranges is None else channel.upload([[bytes_of(run.ranges)]])[0],
        )


def spans(sizes: Sequence[int]) -> tuple[list[tuple[int, int]], int]:
    """An aligned start for each size, with that size; and the room that all take."""
    starts = [0, *itertools.accumulate(map(aligned, sizes))]
    return list(zip(starts, sizes, strict=False)), starts[-1]


@dataclass(eq=False, slots=True)
class DeviceTransfer(Transfer):
    """Its whole payload is on the host before the courier sees it, and stays until the round ends."""

    device_share: Share = field(init=False)
    payload: memoryview = field(init=False)
    edges: NDArray[np.int64] | None = None  # of the chunks in the payload, if their length varies
    results: dict[int, tuple[memoryview, NDArray[np.uint64] | None]] = field(default_factory=dict)  # by first chunk

    @classmethod
    def of(cls, share: Share) -> "DeviceTransfer":
        whole = 0, share.layout.chunks
        transfer = cls(share.operation, (), (), share.chunks, whole, whole)
        transfer.device_share = share
        return transfer

    def ready_payload(self, first: int, end: int) -> memoryview:
        if self.edges is None:
            up, start = self.operation.layout.up, (first - self.share[0]) * self.operation.layout.up.chunk_bytes
            return self.payload[start : start + up.most_bytes(first, end)]
        return self.payload[self.edges[first - self.share[0]] : self.edges[end - self.share[0]]]

    def encode(self, first: int, end: int, machine: int, out: memoryview) -> int:
        ready = self.ready_payload(first, end)
        _native.copy(ready, out[: len(ready)])
        return len(ready)

    def decode(self, first: int, end: int, payload: memoryview) -> None:
        """Only checks and keeps it: one launch decodes the whole share."""
        down, elements = self.operation.layout.down, self.operation.layout.elements(first, end)
        kept, offsets = np.empty(len(payload) if down.framed else down.most_bytes(first, end), np.uint8).data, None
        _native.copy(payload, kept)
        if down.format and down.framed:
            offsets = jobs.block_offsets(down.format, kept, elements.stop - elements.start)
        self.results[first] = kept, offsets

    def reduce_in_place(self) -> None:
        """The encoder has done so."""

    def result(self) -> tuple[list[memoryview], list[memoryview]]:
        """The pieces of the whole share's result, and of its blocks' offsets."""
        pieces, offsets, length = [], [], 0
        for first in sorted(self.results):
            piece, within = self.results[first]
            pieces.append(piece)
            if within is not None:
                offsets.append((within + np.uint64(length)).data.cast("B"))
            length += len(piece)
        return pieces, offsets
