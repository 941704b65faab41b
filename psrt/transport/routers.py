"""A server's end of the bulk path. A message for a peer that is gone is dropped: the scheduler reports that."""

import contextlib
import socket
from collections.abc import Sequence
from typing import Any, Protocol

import zmq

from psrt.config import Config
from psrt.transport import sockets
from psrt.transport.poller import Poller
from psrt.transport.sockets import Frame
from psrt.transport.zmtp import Connection

Arrivals = list[tuple[bytes, list[memoryview]]]  # each with its sender's identity


class Router(Protocol):
    """Its owner passes `receive` the poller's keys that it does not know, and calls `look` several times a second."""

    def send(self, peer: bytes, frames: Sequence[Frame]) -> None: ...

    def receive(self, key: Any) -> Arrivals: ...

    def look(self) -> None: ...

    def close(self) -> None: ...


def serve_on(listener: socket.socket, context: sockets.Context, config: Config, poller: Poller) -> Router:
    if config.bulk_uses_libzmq:
        return _LibzmqRouter(listener, context, config, poller)
    return _DirectRouter(listener, config, poller)


class _DirectRouter:
    def __init__(self, listener: socket.socket, config: Config, poller: Poller) -> None:
        self._listener, self._poller = listener, poller
        self._patience = config.heartbeat_timeout * sockets.SERVER_PATIENCE
        self._peer_of: dict[Connection, bytes | None] = {}
        self._connections: dict[bytes, Connection] = {}
        self._accepting = False
        listener.setblocking(False)
        self.look()

    def send(self, peer: bytes, frames: Sequence[Frame]) -> None:
        if connection := self._connections.get(peer):
            connection.stream.send(frames)

    def receive(self, key: Any) -> Arrivals:
        if key is self:
            self._accept()
        if key not in self._peer_of:
            return []
        messages, peer = key.receive(), self._peer_of[key]
        if peer is None and key.peer is not None:
            peer = self._peer_of[key] = key.peer or sockets.new_identity()
            if peer in self._connections:  # it has dialled again before this side noticed the loss
                self._drop(self._connections[peer])
            self._connections[peer] = key
        if key.ended:
            self._drop(key)
        return [(peer, frames) for frames in messages] if peer else []

    def _accept(self) -> None:
        try:
            tcp, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:  # out of descriptors, so wait until the next look
            self._poller.forget(self._listener.fileno())
            self._accepting = False
            return
        with contextlib.suppress(OSError):
            self._peer_of[Connection(tcp, self._poller, None, self._patience, b"ROUTER")] = None

    def _drop(self, connection: Connection) -> None:
        if peer := self._peer_of.pop(connection):
            del self._connections[peer]
        connection.close()

    def look(self) -> None:
        if not self._accepting:
            self._poller.watch(self._listener.fileno(), self)
            self._accepting = True
        for connection in [connection for connection in self._peer_of if connection.ended]:
            self._drop(connection)

    def close(self) -> None:
        for connection in list(self._peer_of):
            self._drop(connection)
        self._listener.close()


class _LibzmqRouter:
    def __init__(self, listener: socket.socket, context: sockets.Context, config: Config, poller: Poller) -> None:
        self._socket = sockets.data_socket(context, zmq.ROUTER, config)
        sockets.adopt(self._socket, listener)
        poller.watch(self._socket, self)

    def send(self, peer: bytes, frames: Sequence[Frame]) -> None:
        sockets.send_frames(self._socket, [peer, *frames])

    def receive(self, key: Any) -> Arrivals:
        return [(bytes(peer), frames) for peer, *frames in sockets.waiting_messages(self._socket)]

    def look(self) -> None:
        """libzmq's threads do this work."""

    def close(self) -> None:
        self._socket.close()
