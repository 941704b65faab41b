"""Sets up the bulk path, whose bytes csrc/io moves: on its own threads, or through libzmq."""

import logging
import os
import platform
import re
import socket
import sys

import zmq

from psrt import _native
from psrt.config import Config
from psrt.transport import sockets

NO_PAYLOAD = memoryview(b"")
new_buffer = _native.new_buffer

_WAITS_FOR_WHOLE_FRAMES = tuple(map(int, re.findall(r"\d+", platform.release())[:2])) >= (4, 18)
_MOST_SERVER_THREADS = 8


def _settings(config: Config, threads: int, patience: float) -> _native.SocketSettings:
    return _native.SocketSettings(threads, patience, _WAITS_FOR_WHOLE_FRAMES, config.log_level <= logging.DEBUG)


def worker_settings(config: Config) -> _native.SocketSettings:
    return _settings(config, 1, config.heartbeat_timeout)


def server_settings(config: Config) -> _native.SocketSettings:
    threads = config.server_io_threads or min(max(1, len(os.sched_getaffinity(0)) // 2), _MOST_SERVER_THREADS)
    return _settings(config, threads, config.heartbeat_timeout * sockets.SERVER_PATIENCE)


def pump(native: _native.Sockets, source: sockets.Socket, dealer: _native.Link | None) -> None:
    """From here on only native threads may use the socket, until its link is forgotten or they have stopped."""
    native.adopt(sys.modules[zmq.backend.Socket.__module__].__file__ or "", source.underlying, dealer)


def serve_on(
    listener: socket.socket, native: _native.Sockets, context: sockets.Context, config: Config
) -> sockets.Socket | None:
    """Takes the listener over. Close the result, if there is one, once the native threads have stopped."""
    if not config.bulk_uses_libzmq:
        listener.setblocking(False)
        native.listen(listener.detach())
        return None
    router = sockets.data_socket(context, zmq.ROUTER, config)
    sockets.adopt(router, listener)
    try:
        pump(native, router, None)
    except BaseException:
        router.close()
        raise
    return router
