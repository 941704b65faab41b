"""The dialling end of one connection. It is mended when it drops, and loses what was under way."""

import contextlib
import errno
import socket
import time
from typing import Any, Protocol, cast

import zmq

from psrt import _native
from psrt.config import Config
from psrt.transport import bulk, sockets

_REDIAL_SECONDS = 0.05
_BUSY_TIMEOUTS = 12  # heartbeat timeouts for which a server's I/O thread may take nothing


class Dealer(Protocol):
    """Its messages travel under its link's name. Its owner calls `look` several times a second."""

    link: _native.Link

    @property
    def connected(self) -> bool: ...

    @property
    def hint(self) -> str:
        """A guess at why it does not answer."""

    def awaits_busy_server(self) -> bool:
        """The server's host has accepted a new connection, and only its thread has yet to answer."""

    def look(self) -> bool:
        """Whether the connection has been mended since the last call."""

    def close(self, linger: int = 0) -> None: ...


def dial(
    native: _native.Sockets,
    context: sockets.Context,
    config: Config,
    name: bytes,
    endpoint: str,
    service: str,
) -> Dealer:
    if config.bulk_uses_libzmq:
        return _LibzmqDealer(native, context, config, name, endpoint, service)
    return _DirectDealer(native, config, name, endpoint, service)


class _DirectDealer:
    hint = ""

    def __init__(self, native: _native.Sockets, config: Config, name: bytes, endpoint: str, service: str) -> None:
        self._native, self._config, self._name, self._endpoint, self._service = native, config, name, endpoint, service
        self.link, self._identity = native.keep(name, dials=True), sockets.new_identity()
        self._handshakes = self._handshakes_when_dialled = 0
        self._next_dial = self._patient_until = 0.0
        self.look()

    @property
    def connected(self) -> bool:
        return self.link.up

    def _dial(self) -> None:
        family, target = socket.AF_UNIX, cast(Any, sockets.unix_address(self._endpoint))
        if self._endpoint.startswith("tcp://"):
            family, _, _, _, target = socket.getaddrinfo(*sockets.target_of(self._endpoint), type=socket.SOCK_STREAM)[0]
        with socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as stream:
            # The kernel may give it the very port that it dials, if nothing listens there.
            if stream.connect_ex(target) in (0, errno.EINPROGRESS) and stream.getsockname() != target:
                self._native.connect(self.link, stream.detach(), self._identity)

    def look(self) -> bool:
        link, now = self.link, time.monotonic()
        if link.down and now >= self._next_dial:
            if link.peer_encrypts and not link.handshakes:
                raise sockets.encryption_mismatch(self._service)
            if link.handshakes > self._handshakes_when_dialled:
                self._patient_until = now + self._config.heartbeat_timeout * _BUSY_TIMEOUTS
            self._next_dial, self._handshakes_when_dialled = now + _REDIAL_SECONDS, link.handshakes
            with contextlib.suppress(OSError):  # its owner sees that it stays down
                self._dial()
        before, self._handshakes = self._handshakes, link.handshakes
        return self._handshakes > max(1, before)

    def awaits_busy_server(self) -> bool:
        return not self.link.up and time.monotonic() < self._patient_until and self.link.accepted

    def close(self, linger: int = 0) -> None:
        self._native.forget(self._name)


class _LibzmqDealer:
    def __init__(
        self,
        native: _native.Sockets,
        context: sockets.Context,
        config: Config,
        name: bytes,
        endpoint: str,
        service: str,
    ) -> None:
        self._native, self._name, self.link = native, name, native.keep(name, dials=True)
        self._socket = sockets.data_socket(context, zmq.DEALER, config)
        self._watch = sockets.ConnectionWatch(self._socket, service)
        self.look = self._watch.update
        try:
            sockets.connect(self._socket, endpoint)
            bulk.pump(native, self._socket, self.link)
        except BaseException:
            self.close()
            raise

    @property
    def connected(self) -> bool:
        return self._watch.down_since is None

    @property
    def hint(self) -> str:
        return self._watch.hint

    def awaits_busy_server(self) -> bool:
        return False  # a server on libzmq answers from another thread

    def close(self, linger: int = 0) -> None:
        self._native.forget(self._name)
        self._watch.close()
        self._socket.close(linger)
