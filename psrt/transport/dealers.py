"""A worker's end of the bulk path. It mends a dropped connection by itself, and loses what was under way."""

import contextlib
import errno
import socket
import time
from collections.abc import Sequence
from typing import Protocol

import zmq

from psrt.config import Config
from psrt.transport import sockets
from psrt.transport.poller import Poller
from psrt.transport.sockets import Frame
from psrt.transport.zmtp import Connection

_REDIAL_SECONDS = 0.05


class Dealer(Protocol):
    """Its owner calls `receive` when the poller gives its key, and `look` several times a second."""

    @property
    def connected(self) -> bool: ...

    def awaits_busy_server(self) -> bool:
        """The server's host has accepted a new connection, and only its loop has yet to answer."""

    def send(self, frames: Sequence[Frame]) -> None: ...

    def receive(self) -> list[list[memoryview]]: ...

    def look(self) -> bool:
        """Whether the connection has been mended since the last call."""

    def round_trip(self) -> float: ...

    def close(self) -> None: ...


def dial(
    context: sockets.Context, config: Config, poller: Poller, key: object, address: str, port: int, service: str
) -> Dealer:
    if config.bulk_uses_libzmq:
        return _LibzmqDealer(context, config, poller, key, sockets.tcp_endpoint(address, port), service)
    return _DirectDealer(config, poller, key, address, port, service)


class _DirectDealer:
    def __init__(self, config: Config, poller: Poller, key: object, address: str, port: int, service: str) -> None:
        self._config, self._poller, self._key = config, poller, key
        self._target, self._service = (address, port), service
        self._identity = sockets.new_identity()
        self._connection: Connection | None = None
        self._unsent: list[Sequence[Frame]] = []
        self.connected = self._has_connected = self._mended = False
        self._next_dial = self._patient_until = 0.0
        self.look()

    def _dial(self) -> Connection:
        family, kind, _, _, target = socket.getaddrinfo(*self._target, type=socket.SOCK_STREAM)[0]
        with contextlib.ExitStack() as on_failure:
            tcp = on_failure.enter_context(socket.socket(family, kind | socket.SOCK_NONBLOCK))
            if (code := tcp.connect_ex(target)) not in (0, errno.EINPROGRESS):
                raise OSError(code)
            patience = self._config.heartbeat_timeout
            connection = Connection(tcp, self._poller, self._key, patience, b"DEALER", self._identity)
            on_failure.pop_all()
        return connection

    def send(self, frames: Sequence[Frame]) -> None:
        if self._connection and self.connected:
            self._connection.stream.send(frames)
        else:
            self._unsent.append(frames)

    def receive(self) -> list[list[memoryview]]:
        if (connection := self._connection) is None:
            return []
        messages = connection.receive()
        if connection.ended:
            self.close()
            if connection.peer_encrypts and not self._has_connected:
                raise sockets.encryption_mismatch(self._service)
        elif not self.connected and connection.peer is not None:
            self.connected, self._mended, self._has_connected = True, self._has_connected, True
            while self._unsent:
                connection.stream.send(self._unsent.pop(0))
        return messages

    def look(self) -> bool:
        if self._connection and self._connection.ended:
            self.close()
        if self._connection is None and (now := time.monotonic()) >= self._next_dial:
            self._next_dial = now + _REDIAL_SECONDS
            with contextlib.suppress(OSError):  # its owner sees that it stays down
                self._connection = self._dial()
        mended, self._mended = self._mended, False
        return mended

    def awaits_busy_server(self) -> bool:
        if self._connection and not self.connected and time.monotonic() < self._patient_until:
            with contextlib.suppress(OSError):
                return bool(self._connection.tcp.getpeername())
        return False

    def round_trip(self) -> float:
        return sockets.round_trip(self._connection.tcp.fileno()) if self._connection and self.connected else 0.0

    def close(self) -> None:
        if self.connected:
            self._patient_until = time.monotonic() + self._config.heartbeat_timeout * sockets.SERVER_PATIENCE
        if self._connection:
            self._connection.close()
        self._connection, self.connected = None, False


class _LibzmqDealer:
    def __init__(
        self, context: sockets.Context, config: Config, poller: Poller, key: object, endpoint: str, service: str
    ) -> None:
        self._socket, self._poller = sockets.data_socket(context, zmq.DEALER, config), poller
        self._watch = sockets.ConnectionWatch(self._socket, service)
        self.look, self.round_trip = self._watch.update, self._watch.round_trip
        sockets.connect(self._socket, endpoint)
        poller.watch(self._socket, key)

    @property
    def connected(self) -> bool:
        return self._watch.down_since is None

    def awaits_busy_server(self) -> bool:
        return False  # a server on libzmq answers from another thread

    def send(self, frames: Sequence[Frame]) -> None:
        sockets.send_frames(self._socket, frames)

    def receive(self) -> list[list[memoryview]]:
        return sockets.waiting_messages(self._socket)

    def close(self) -> None:
        self._poller.forget(self._socket)
        self._watch.close()
        self._socket.close()
