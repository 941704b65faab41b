"""One TCP connection that speaks ZeroMQ's wire protocol, ZMTP 3.0 with the NULL mechanism, without libzmq's threads."""

import contextlib
import socket
import time

from psrt.transport import sockets
from psrt.transport.poller import Poller

_SIGNATURE, _MECHANISM = b"\xff" + bytes(8) + b"\x7f", b"NULL".ljust(20, b"\0")
_GREETING = (_SIGNATURE + b"\3\0" + _MECHANISM).ljust(64, b"\0")
_READY = b"\5READY"
_HANDSHAKE_SECONDS = 30.0


def _ready_command(properties: dict[bytes, bytes]) -> bytes:
    body = _READY + b"".join(
        bytes([len(name)]) + name + len(value).to_bytes(4, "big") + value for name, value in properties.items()
    )
    return bytes([4, len(body)]) + body


def _identity_in(command: bytes) -> bytes:
    rest = command[len(_READY) : 4096]
    while rest:
        start = 5 + rest[0]
        end = start + int.from_bytes(rest[start - 4 : start], "big")
        if rest[1 : start - 4].lower() == b"identity":
            return rest[start:end][:255]
        rest = rest[end:]
    return b""


class Connection:
    def __init__(
        self, tcp: socket.socket, poller: Poller, key: object, patience: float, kind: bytes, identity: bytes = b""
    ) -> None:
        """`tcp` may still be connecting. The kernel gives it up after `patience` seconds without an answer."""
        tcp.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in (
            (socket.TCP_NODELAY, 1),
            (socket.TCP_KEEPIDLE, sockets.KEEPALIVE_IDLE_SECONDS),
            (socket.TCP_KEEPINTVL, 1),
            (socket.TCP_USER_TIMEOUT, sockets.milliseconds(patience)),
        ):
            tcp.setsockopt(socket.IPPROTO_TCP, option, value)
        self.tcp, self._poller = tcp, poller
        self.stream = poller.stream(tcp.fileno(), key or self)
        self.peer: bytes | None = None  # its identity, which may be empty, once the handshake is over
        self.peer_encrypts = False
        self._greeted = self._refused = False
        self._opened = time.monotonic()
        self.stream.send_raw(_GREETING + _ready_command({b"Socket-Type": kind, b"Identity": identity}))

    @property
    def ended(self) -> bool:
        if self.peer is None and (self._refused or time.monotonic() - self._opened > _HANDSHAKE_SECONDS):
            return True
        return self.stream.ended

    def receive(self) -> list[list[memoryview]]:
        messages = []
        for arrival in self.stream.take():
            if self.peer is None:
                self._shake_hands(b"" if isinstance(arrival, list) else bytes(arrival))
            elif isinstance(arrival, list):
                messages.append(arrival)
        return messages

    def _shake_hands(self, received: bytes) -> None:
        if not self._greeted:
            self._greeted, self.peer_encrypts = True, received[12:17] == b"CURVE"
            self._refused = received[0] != 0xFF or received[10] < 3 or received[12:32] != _MECHANISM
        elif received.startswith(_READY) and not self._refused:
            self.peer = _identity_in(received)
        else:
            self._refused = True

    def close(self) -> None:
        self._poller.forget(self.tcp.fileno())
        with contextlib.suppress(OSError):  # a forked child's copy must not keep it open
            self.tcp.shutdown(socket.SHUT_RDWR)
        self.tcp.close()
        del self.stream
