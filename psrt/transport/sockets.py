"""The one place where ZeroMQ sockets are made, and what service loops need around them."""

import os
import secrets
import socket
import time
from typing import TYPE_CHECKING

import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from psrt import _native
from psrt.config import MAX_PARTITION_BYTES, Config
from psrt.errors import SetupError
from psrt.transport.access import derived
from psrt.transport.addresses import host_port

if TYPE_CHECKING:
    Socket = zmq.Socket[bytes]
    Context = zmq.Context[Socket]
else:
    Socket, Context = zmq.Socket, zmq.Context

# Plain integers: arithmetic on pyzmq's enums costs more than a small send.
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)

MAX_FRAME_BYTES = 2 * MAX_PARTITION_BYTES
KEEPALIVE_IDLE_SECONDS = 2
_CURVE_OVERHEAD_BYTES = 1024
FAREWELL_MS = 1000  # how long a closing socket may take to deliver its last words


def new_context(config: Config) -> Context:
    return zmq.Context(io_threads=config.io_threads or min(4, max(1, len(os.sched_getaffinity(0)) // 4)))


def new_identity() -> bytes:
    """It outlasts a dropped connection, and nobody can guess it. libzmq reserves ids that start with a zero."""
    return b"p" + secrets.token_bytes(16)


def encryption_mismatch(service: str) -> SetupError:
    return SetupError(f"{service} and this process disagree on PSRT_ENCRYPT")


def _encrypt(made: Socket, token: str) -> None:
    """Only holders of the token can know the services' public key."""
    if not zmq.has("curve"):
        raise SetupError("PSRT_ENCRYPT is set, but this libzmq lacks CURVE: install pyzmq's own wheel")
    secret = z85.encode(derived(token, "curve"))
    if made.type == zmq.ROUTER:
        made.curve_server, made.curve_secretkey = 1, secret
        made.maxmsgsize = _native.FRAME_PIECE_BYTES + _CURVE_OVERHEAD_BYTES  # csrc/io/pieces.h says why
    else:
        made.curve_serverkey = zmq.curve_public(secret)
        made.curve_publickey, made.curve_secretkey = zmq.curve_keypair()


def data_socket(context: Context, kind: int, config: Config) -> Socket:
    """No ZMTP heartbeats, which close a healthy connection whose queue is full. TCP notices a cut link."""
    made = context.socket(kind)
    made.linger = 0
    made.sndhwm = 0  # byte windows bound what is queued; a message count would drop or block
    made.maxmsgsize = MAX_FRAME_BYTES
    made.tcp_keepalive, made.tcp_keepalive_idle, made.tcp_keepalive_intvl = 1, KEEPALIVE_IDLE_SECONDS, 1
    made.tcp_maxrt = milliseconds(config.heartbeat_timeout + config.patience)
    if kind == zmq.ROUTER:
        made.router_mandatory = made.router_handover = 1
    else:
        made.routing_id = new_identity()
        made.rcvhwm = 0  # windows bound it, and a worker that holds the GIL must not look cut off
    if config.encrypts:
        _encrypt(made, config.token)
    return made


def milliseconds(seconds: float) -> int:
    return max(1, min(int(seconds * 1000), 2**31 - 1))


def tcp_endpoint(address: str, port: int) -> str:
    return f"tcp://{host_port(address, port)}"


def target_of(endpoint: str) -> tuple[str, int]:
    """Of a TCP endpoint."""
    address, _, port = endpoint.removeprefix("tcp://").rpartition(":")
    return address.strip("[]"), int(port)


def unix_address(endpoint: str) -> str:
    return endpoint.replace("ipc://@", "\0", 1)


def connect(dealer: Socket, endpoint: str) -> None:
    dealer.ipv6 = endpoint.startswith("tcp://[")
    dealer.connect(endpoint)


def adopt(router: Socket, listener: socket.socket) -> None:
    """Serves a socket that is already listening, so that its port was never free for another to take."""
    name = listener.getsockname()
    endpoint = f"ipc://@{name[1:].decode()}" if listener.family == socket.AF_UNIX else tcp_endpoint(*name[:2])
    listener.setblocking(False)
    router.ipv6 = listener.family == socket.AF_INET6
    router.use_fd = listener.detach()
    router.bind(endpoint)


def readable(source: Socket) -> bool:
    return bool(int(source.get(_EVENTS)) & _POLLIN)


class ConnectionWatch:
    """Follows a dealer's connection, which libzmq mends in silence, losing messages."""

    def __init__(self, dealer: Socket, service: str) -> None:
        failures = zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
        self.socket = dealer.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | failures)
        self.socket.linger = 0
        self._dealer, self._service = dealer, service
        self.has_connected = False
        self.down_since: float | None = time.monotonic()
        self.hint = ""  # a guess at why it does not answer

    def update(self) -> bool:
        """Whether the connection has been mended since the last call."""
        mended = False
        while readable(self.socket):
            event = recv_monitor_message(self.socket)
            if event["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                mended, self.has_connected, self.down_since = self.has_connected, True, None
            elif event["event"] == zmq.EVENT_DISCONNECTED:
                self.down_since = self.down_since or time.monotonic()
            elif event["value"] == zmq.PROTOCOL_ERROR_ZMTP_MECHANISM_MISMATCH and not self.has_connected:
                raise encryption_mismatch(self._service)
            else:
                self.hint = ", which hangs up: check that both have the same PSRT_TOKEN and PSRT_ENCRYPT"
        return mended

    def close(self) -> None:
        # libzmq's I/O thread would block on an event that nobody can receive.
        self._dealer.disable_monitor()
        self.socket.close()
