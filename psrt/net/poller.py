"""Waiting on plain and ZeroMQ sockets at once."""

import select
from typing import Any

from psrt.net import sockets


class Poller:
    """A source is watched under a key, which `ready` gives back. A key may come with nothing to read."""

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self.descriptor = self._epoll.fileno()
        self._keys: dict[int, Any] = {}
        # Their descriptors signal only changes, and any call on the socket may use the signal up.
        self._asked: dict[int, sockets.Socket] = {}

    def watch(self, source: sockets.Socket | int, key: Any) -> None:
        descriptor = source if isinstance(source, int) else source.fileno()
        self._epoll.register(descriptor, select.EPOLLIN)
        self._keys[descriptor] = key
        if not isinstance(source, int):
            self._asked[descriptor] = source

    def forget(self, source: sockets.Socket | int) -> None:
        """Before it is closed: a forked child's copy would keep it in the set."""
        descriptor = source if isinstance(source, int) else source.fileno()
        self._epoll.unregister(descriptor)
        del self._keys[descriptor]
        self._asked.pop(descriptor, None)

    def ready(self, seconds: float) -> list[Any]:
        keys = self._keys
        found = [keys[descriptor] for descriptor, source in self._asked.items() if sockets.readable(source)]
        for descriptor, _ in self._epoll.poll(0 if found or seconds < 0 else seconds, len(keys) or 1):
            if descriptor not in self._asked or keys[descriptor] not in found:
                found.append(keys[descriptor])
        return found

    def close(self) -> None:
        self._epoll.close()
