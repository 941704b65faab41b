"""A TCP relay on loopback that records what passes, and can drop its connections with data in them."""

import contextlib
import socket
import struct
import threading


class Relay:
    def __init__(self, target, address="127.0.0.1"):
        self._listener = socket.create_server((address, 0))
        self.port = self._listener.getsockname()[1]
        self._target, self._connections, self.seen = target or ("127.0.0.1", self.port), [], bytearray()
        self._resets = False

    @classmethod
    def beside_port_of_own(cls, address):
        """Listens on `address`, and passes to the same port of 127.0.0.1."""
        return cls(None, address)

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.drop_connections()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                try:
                    if self._resets:
                        near.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                        raise ConnectionResetError
                    far = socket.create_connection(self._target)
                except OSError:
                    near.close()
                    continue
                for ends in ((near, far), (far, near)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()
                # Last, since an error from a socket that was dropped meanwhile would end this loop.
                self._connections += near, far

    def _pump(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                self.seen += data[: max(0, (1 << 22) - len(self.seen))]
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    @contextlib.contextmanager
    def resetting(self):
        """As a VPN does while it reconnects."""
        self._resets = True
        self.drop_connections()
        yield
        self._resets = False

    def drop_connections(self):
        connections, self._connections = self._connections, []
        for connection in connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            connection.close()
