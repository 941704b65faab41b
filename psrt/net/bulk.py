"""The bulk path between a worker and a server: ZeroMQ frames, or shared memory on one host."""

import weakref
from typing import NamedTuple

import numpy as np
import zmq

from psrt import _native
from psrt.errors import ProtocolError
from psrt.log import logger
from psrt.net import sockets, wire
from psrt.net.messages import Message
from psrt.net.shared_memory import ALIGNMENT, Allocator
from psrt.net.wire import Location

REGION_BYTES = 128 << 20  # half for each direction
_MIN_SHARED_BYTES = 16384  # below this a frame is cheaper
_MIN_ZERO_COPY_BYTES = 1 << 19  # pyzmq wakes a Python thread to free each zero-copy frame
_BUSY, _FREE = 1, 0  # in the byte that precedes a payload's alignment gap

NO_PAYLOAD = memoryview(b"")


class Payload(NamedTuple):
    data: memoryview
    location: Location | None = None

    def shortened(self, length: int) -> "Payload":
        return Payload(self.data[:length], self.location and self.location._replace(length=length))


def new_buffer(length: int) -> memoryview:
    return np.empty(length, np.uint8).data


class Channel:
    """One end of a link. A payload that shared memory cannot hold travels as a frame."""

    def __init__(self, socket: sockets.Socket, peer: bytes | None = None) -> None:
        self._socket, self.peer = socket, peer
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
        """Returns the bytes sent. The scheduler, not this method, reports a peer that is gone."""
        data, location = payload or (NO_PAYLOAD, None)
        if location is None and (shared := self._reserve_shared(len(data))):
            _native.copy(data, shared.data)
            location = shared.location
        header = wire.pack(message, location)
        self.shared_bytes_sent += len(data) if location else 0
        logger.debug("sending %s with %d bytes", type(message).__name__, len(data))
        try:
            if self.peer is not None:
                self._socket.send(self.peer, sockets.MORE | sockets.NOBLOCK)
            if location is None and len(data):
                self._socket.send(header, sockets.MORE | sockets.NOBLOCK)
                self._socket.send(data, sockets.NOBLOCK, copy=len(data) < _MIN_ZERO_COPY_BYTES)
            else:
                self._socket.send(header, sockets.NOBLOCK)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                raise
        return len(header) + len(data)

    def open(self, frames: list[zmq.Frame]) -> tuple[Message, memoryview]:
        """A received message. The sender gets shared memory back when the payload's last view is dropped."""
        if not 1 <= len(frames) <= 2:
            raise ProtocolError(f"a message of {len(frames)} frames")
        message, location = wire.unpack_with_location(frames[0].bytes)
        if location is None:
            return message, frames[1].buffer if len(frames) == 2 else NO_PAYLOAD
        offset, length = location
        if self._inbox is None or offset < ALIGNMENT or not 0 < length <= len(self._inbox) - offset:
            raise ProtocolError("a payload outside the shared memory")
        lease = np.frombuffer(self._inbox, np.uint8, length, offset)
        weakref.finalize(lease, self._inbox.__setitem__, offset - ALIGNMENT, _FREE).atexit = False
        return message, lease.data


def receive_frames(socket: sockets.Socket) -> list[zmq.Frame]:
    """One waiting message, without copying."""
    frames = [socket.recv(copy=False)]
    while frames[-1].more:
        frames.append(socket.recv(copy=False))
    return frames
