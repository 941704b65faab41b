"""Control messages arrive once and in order, although some are lost whenever a connection is mended."""

import collections

from psrt.protocol.messages import Ping


class Numbering:
    """One end of a member's connection to the scheduler. A numbered message carries its number in a second frame."""

    def __init__(self) -> None:
        self._unconfirmed: collections.deque[tuple[bytes, bytes]] = collections.deque()
        self._sent = self._received = 0

    def numbered(self, frame: bytes) -> tuple[bytes, bytes]:
        self._sent += 1
        self._unconfirmed.append((frame, self._sent.to_bytes(8, "little")))
        return self._unconfirmed[-1]

    def accepts(self, number: bytes | memoryview) -> bool:
        """False for a repeat, and for what follows a gap."""
        if int.from_bytes(number[:8], "little") != self._received + 1:
            return False
        self._received += 1
        return True

    def unconfirmed(self) -> list[tuple[bytes, bytes]]:
        return list(self._unconfirmed)

    def ping(self, missing: bool = False) -> Ping:
        return Ping(self._sent, self._received, missing)

    def lacks(self, ping: Ping) -> bool:
        return ping.sent > self._received

    def on_ping(self, ping: Ping) -> list[tuple[bytes, bytes]]:
        """What to send again."""
        while self._unconfirmed and self._sent - len(self._unconfirmed) < ping.received:
            self._unconfirmed.popleft()
        return self.unconfirmed() if ping.missing else []
