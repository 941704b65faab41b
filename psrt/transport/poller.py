"""Waiting on plain and ZeroMQ sockets at once."""

import platform
import re
import select
from typing import Any

from psrt import _native
from psrt.transport import sockets

# An older kernel may never wake a reader that asks for more than its receive buffer holds.
_WAITS_FOR_WHOLE_FRAMES = tuple(map(int, re.findall(r"\d+", platform.release())[:2])) >= (4, 18)


class Poller:
    """A source is watched under a key, which `ready` gives back. A key may come with nothing to read."""

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._streams: dict[int, _native.Stream] = {}
        self._keys: dict[int, Any] = {}
        # Their descriptors signal only changes, and any call on the socket may use the signal up.
        self._asked: dict[int, sockets.Socket] = {}

    def watch(self, source: sockets.Socket | int, key: Any) -> None:
        descriptor = source if isinstance(source, int) else source.fileno()
        self._epoll.register(descriptor, select.EPOLLIN)
        self._keys[descriptor] = key
        if not isinstance(source, int):
            self._asked[descriptor] = source

    def stream(self, descriptor: int, key: Any) -> _native.Stream:
        """Its bytes move while `ready` waits, and its key comes only with whole messages, or when it ends."""
        self.watch(descriptor, key)
        made = _native.Stream(descriptor, self._epoll.fileno(), sockets.MAX_FRAME_BYTES, _WAITS_FOR_WHOLE_FRAMES)
        return self._streams.setdefault(descriptor, made)

    def forget(self, source: sockets.Socket | int) -> None:
        """Before it is closed: a forked child's copy would keep it in the set."""
        descriptor = source if isinstance(source, int) else source.fileno()
        self._epoll.unregister(descriptor)
        del self._keys[descriptor]
        self._asked.pop(descriptor, None)
        self._streams.pop(descriptor, None)

    def ready(self, seconds: float) -> list[Any]:
        keys = self._keys
        found = [keys[descriptor] for descriptor, source in self._asked.items() if sockets.readable(source)]
        for descriptor in _native.wait_for_news(self._epoll.fileno(), self._streams, 0.0 if found else seconds):
            if descriptor not in self._asked or keys[descriptor] not in found:
                found.append(keys[descriptor])
        return found

    def close(self) -> None:
        self._epoll.close()
