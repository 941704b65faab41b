"""The connections between a machine's ranks and its local rank 0, over which the core orders their tensors."""

import socket

from psrt import _native
from psrt.protocol.messages import SharedRegion


def _address(staging: SharedRegion) -> str:
    """An abstract Unix socket leaves no file behind."""
    return f"\0psrt-{staging.token}"


def _name(local_rank: int) -> bytes:
    return b"local rank %d" % local_rank


def listen(staging: SharedRegion, local_size: int) -> socket.socket:
    """Local rank 0 does so before it registers, so that the others never dial too early."""
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    listener.bind(_address(staging))
    listener.listen(local_size)
    return listener


def accept(io: _native.WorkerIo, listener: socket.socket, local_size: int) -> None:
    for local_rank in range(1, local_size):
        io.add_local_link(local_rank, io.sockets.keep(_name(local_rank), dials=False))
    io.sockets.listen(listener.detach())


def dial(io: _native.WorkerIo, leader: SharedRegion, local_rank: int) -> None:
    link = io.sockets.keep(_name(0), dials=True)
    io.add_local_link(0, link)
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM) as connection:
        connection.connect(_address(leader))
        io.sockets.connect(link, connection.detach(), _name(local_rank))
