"""What this process has sent over TCP, by the kernel's count."""

import contextlib
import os
import socket
import struct
from collections.abc import Container

from psrt.transport.addresses import is_loopback

_UP_TO_BYTES_ACKED = struct.Struct("120xQ")  # of struct tcp_info


def bytes_to_other_hosts(ignored_ports: Container[int]) -> int:
    """On the connections that are still open."""
    by_connection = {}
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError, struct.error):
            if not (name := os.readlink(f"/proc/self/fd/{descriptor}")).startswith("socket:"):
                continue
            # With this type, Python leaves the socket's own mode alone.
            with socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=os.dup(int(descriptor))) as copy:
                facts = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _UP_TO_BYTES_ACKED.size)
                address, port = copy.getpeername()[:2]
                if address != copy.getsockname()[0] and not is_loopback(address) and port not in ignored_ports:
                    (by_connection[name],) = _UP_TO_BYTES_ACKED.unpack(facts)
    return sum(by_connection.values())
