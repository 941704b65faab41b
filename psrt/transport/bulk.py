"""Sets up the bulk path, whose bytes csrc/io moves: on its own threads, or through libzmq."""

import dataclasses
import logging
import os
import platform
import re
import socket
import sys
import time
from collections.abc import Sequence

import zmq

from psrt import _native
from psrt.config import Config
from psrt.consensus.clocks import Clocks
from psrt.transport import sockets

NO_PAYLOAD = memoryview(b"")
new_buffer = _native.new_buffer

_WAITS_FOR_WHOLE_FRAMES = tuple(map(int, re.findall(r"\d+", platform.release())[:2])) >= (4, 18)
_MOST_SERVER_THREADS = 8
_FAREWELL_LOOK_SECONDS = 0.002


def _settings(config: Config, threads: int, logs: bool) -> _native.SocketSettings:
    timeout, trusts_strangers = config.heartbeat_timeout, not config.token
    return _native.SocketSettings(threads, timeout, _WAITS_FOR_WHOLE_FRAMES, logs, trusts_strangers, config.encrypts)


def worker_settings(config: Config) -> _native.SocketSettings:
    """A worker listens only to its own machine's ranks, which need no token."""
    return _settings(dataclasses.replace(config, token=""), 1, config.log_level <= logging.DEBUG)


def server_settings(config: Config) -> _native.SocketSettings:
    threads = config.server_io_threads or min(max(1, len(os.sched_getaffinity(0)) // 2), _MOST_SERVER_THREADS)
    return _settings(config, threads, config.log_level <= logging.DEBUG)


def for_control(config: Config) -> Config:
    """Heartbeats decide before the kernel does, or a connection that passes only its handshake would seem alive."""
    return dataclasses.replace(config, io_threads=None, heartbeat_timeout=2 * Clocks.of(config).death)


def control_settings(config: Config) -> _native.SocketSettings:
    return _settings(for_control(config), 1, logs=False)


def await_farewell(links: Sequence[_native.Link]) -> None:
    """Closing a connection that has unread bytes would drop those that are still on their way out."""
    deadline = time.monotonic() + sockets.FAREWELL_MS / 1000
    while any(link.is_sending for link in links) and time.monotonic() < deadline:
        time.sleep(_FAREWELL_LOOK_SECONDS)


def pump(native: _native.Sockets, source: sockets.Socket, dealer: _native.Link | None) -> None:
    """From here on only native threads may use the socket, until its link is forgotten or they have stopped."""
    native.adopt(sys.modules[zmq.backend.Socket.__module__].__file__ or "", source.underlying, dealer)


def serve_on(
    listener: socket.socket, native: _native.Sockets, context: sockets.Context, config: Config
) -> sockets.Socket | None:
    """Takes the listener over. Close the result, if there is one, once the native threads have stopped."""
    # libzmq would buffer whatever a stranger sends before the token is checked.
    if not config.bulk_uses_libzmq or (config.token and not config.encrypts):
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
