"""The bulk path between a worker and a server: frames over TCP, or shared memory on one host."""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

from psrt import _native
from psrt.errors import ProtocolError
from psrt.log import logger
from psrt.protocol import wire
from psrt.protocol.messages import Message
from psrt.protocol.wire import Location
from psrt.transport.shared_memory import ALIGNMENT, Allocator
from psrt.transport.sockets import Frame

REGION_BYTES = 128 << 20  # half for each direction
_MIN_SHARED_BYTES = 16384  # below this a frame is cheaper
_BUSY, _FREE = 1, 0  # in the byte that precedes a payload's alignment gap

NO_PAYLOAD = memoryview(b"")
new_buffer = _native.new_buffer


class Payload(NamedTuple):
    data: memoryview
    location: Location | None = None

    def shortened(self, length: int) -> "Payload":
        return Payload(self.data[:length], self.location and self.location._replace(length=length))


class Channel:
    """One end of a link. A payload that shared memory cannot hold travels as a frame."""

    def __init__(self, send_frames: Callable[[Sequence[Frame]], None], peer: bytes | None = None) -> None:
        """Only a server's end has a `peer`."""
        self._send_frames, self.peer = send_frames, peer
        self._inbox: memoryview | None = None
        self._outbox: memoryview | None = None
        self._allocator = Allocator(REGION_BYTES // 2)
        self._lent: list[int] = []
        self.shared_bytes_sent = 0

    @property
    def shares_memory(self) -> bool:
        return self._outbox is not None

    def attach(self, region: memoryview, sends: bool = True) -> None:
        """A server sends through the region only once it knows that the worker has opened it."""
        to_server, to_worker = region[: REGION_BYTES // 2], region[REGION_BYTES // 2 :]
        outbox, self._inbox = (to_server, to_worker) if self.peer is None else (to_worker, to_server)
        self._outbox = outbox if sends else None

    def reserve(self, length: int) -> Payload:
        """A buffer to fill and send."""
        return self._reserve_shared(length) or Payload(new_buffer(length))

    def _reserve_shared(self, length: int) -> Payload | None:
        outbox = self._outbox
        if outbox is None or length < _MIN_SHARED_BYTES:
            return None
        for start in [start for start in self._lent if outbox[start] == _FREE]:
            self._lent.remove(start)
            self._allocator.free(start)
        slot = self._allocator.allocate(ALIGNMENT + length)
        if slot is None:
            return None
        outbox[slot] = _BUSY
        self._lent.append(slot)
        offset = slot + ALIGNMENT
        return Payload(outbox[offset : offset + length], Location(offset, length))

    def send(self, message: Message, payload: Payload | None = None) -> int:
        """Returns the bytes sent. The payload must not change until the peer has it."""
        data, location = payload or (NO_PAYLOAD, None)
        if self._outbox is not None:
            if location is None and (shared := self._reserve_shared(len(data))):
                _native.copy(data, shared.data)
                location = shared.location
            self.shared_bytes_sent += len(data) if location else 0
        header = wire.pack(message, location)
        if logger.isEnabledFor(logging.DEBUG):
            logger.debug("sending %s with %d bytes", type(message).__name__, len(data))
        self._send_frames((header, data) if location is None and data else (header,))
        return len(header) + len(data)

    def open(self, frames: list[memoryview]) -> tuple[Message, memoryview]:
        """A received message. The sender gets shared memory back when the payload's last view is dropped."""
        if not 1 <= len(frames) <= 2:
            raise ProtocolError(f"a message of {len(frames)} frames")
        message, location = wire.unpack_with_location(frames[0])
        if location is None:
            return message, frames[1] if len(frames) == 2 else NO_PAYLOAD
        offset, length = location
        if self._inbox is None or offset < ALIGNMENT or not 0 < length <= len(self._inbox) - offset:
            raise ProtocolError("a payload outside the shared memory")
        return message, _native.lease(self._inbox, offset, length, offset - ALIGNMENT)
