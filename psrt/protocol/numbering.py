"""Control messages arrive once and in order, although libzmq loses some whenever it mends a connection."""

import collections

from psrt.protocol.messages import Ping

HEAL_SECONDS = 1.5  # a control connection that stays down for longer means death


class Numbering:
    """One end of a member's connection to the scheduler. A numbered message carries its number in a second frame."""

    def __init__(self) -> None:
        self._unconfirmed: collections.deque[list[bytes]] = collections.deque()
        self._sent = self._received = self._confirmed_to_peer = 0

    def numbered(self, frame: bytes) -> list[bytes]:
        self._sent += 1
        self._unconfirmed.append([frame, self._sent.to_bytes(8, "little")])
        return self._unconfirmed[-1]

    def accepts(self, number: bytes) -> bool:
        """False for a repeat, and for what follows a gap."""
        if int.from_bytes(number[:8], "little") != self._received + 1:
            return False
        self._received += 1
        return True

    def unconfirmed(self) -> list[list[bytes]]:
        return list(self._unconfirmed)

    def ping(self, missing: bool = False) -> Ping:
        self._confirmed_to_peer = self._received
        return Ping(self._sent, self._received, missing)

    def on_ping(self, ping: Ping) -> tuple[list[list[bytes]], Ping | None]:
        """What to send again, and the answer if one is needed."""
        while self._unconfirmed and self._sent - len(self._unconfirmed) < ping.received:
            self._unconfirmed.popleft()
        missing = ping.sent > self._received
        answer = self.ping(missing) if missing or self._confirmed_to_peer < self._received else None
        return self.unconfirmed() if ping.missing else [], answer
