"""A connection to the scheduler or a server from a process that is no member of the job."""

import contextlib
import time

import zmq

from psrt import _native
from psrt.config import Config
from psrt.errors import PeerTimeoutError
from psrt.protocol import wire
from psrt.protocol.messages import Abort, Message
from psrt.transport import sockets
from psrt.transport.access import Handshake
from psrt.transport.bulk import NO_PAYLOAD

_MIN_ZERO_COPY_BYTES = 1 << 19  # pyzmq wakes a Python thread to free each zero-copy frame


class ClientConnection:
    def __init__(
        self,
        config: Config,
        endpoint: str,
        service: str,
        seconds: float,
        context: sockets.Context | None = None,
        identity: bytes = b"",
    ) -> None:
        """Returns once `send` may be used. Raises SetupError if refused, and PeerTimeoutError after `seconds`."""
        self._own_context = None if context else sockets.new_context(config)
        context = context or self._own_context
        assert context is not None
        self.socket, self.service = sockets.data_socket(context, zmq.DEALER, config), service
        self.socket.routing_id, self._encrypts = identity or self.socket.routing_id, config.encrypts
        self.watch = sockets.ConnectionWatch(self.socket, service)
        try:
            sockets.connect(self.socket, endpoint)
            handshake, deadline = Handshake(config.token, service, self.send, lambda: None), time.monotonic() + seconds
            handshake.start()
            while not handshake.done:
                handshake.consumes(self.receive(deadline - time.monotonic())[0])
        except BaseException:
            self.close()
            raise

    def send(self, message: Message, payload: memoryview = NO_PAYLOAD) -> None:
        """The payload must not change until the peer has it. A message for a peer that is gone is dropped."""
        frames = _native.frames_of(wire.pack(message), payload, self._encrypts)
        with contextlib.suppress(zmq.Again):
            self.socket.send_multipart(frames, zmq.NOBLOCK, copy=len(frames[-1]) < _MIN_ZERO_COPY_BYTES)

    def receive(self, seconds: float) -> tuple[Message, memoryview]:
        deadline = time.monotonic() + seconds
        while not sockets.readable(self.socket):
            self.watch.update()
            if time.monotonic() >= deadline:
                raise PeerTimeoutError(f"{self.service} did not answer{self.watch.hint}")
            zmq.select([self.socket, self.watch.socket], [], [], max(0.0, deadline - time.monotonic()))
        header, payload, *_ = *(frame.buffer for frame in self.socket.recv_multipart(copy=False)), NO_PAYLOAD
        message = wire.unpack(header)
        if isinstance(message, Abort):
            raise wire.error_from(message)
        return message, payload

    def close(self) -> None:
        self.watch.close()
        self.socket.close()
        if self._own_context:
            self._own_context.term()

    def __enter__(self) -> "ClientConnection":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
