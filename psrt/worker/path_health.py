"""Whether the path to a server works. A connection proves nothing: a large message has to come back over it."""

from psrt.consensus.clocks import Clocks

_STALLED_SHARE = 0.8  # of the timeout, after which the kernel gives up a connection that makes no progress


class PathHealth:
    def __init__(self, clocks: Clocks) -> None:
        self._clocks = clocks
        self._is_proven = self._is_connected = False
        self._seconds_in_doubt = self._seconds_connected = 0.0
        self.has_failed = self.drops_large_packets = False

    def prove(self) -> None:
        self._is_proven, self.has_failed, self.drops_large_packets = True, False, False
        self._seconds_in_doubt = self._seconds_connected = 0.0

    @property
    def is_suspect(self) -> bool:
        is_stalled = self._seconds_connected >= self._clocks.timeout / 2
        return self.has_failed or (not self._is_proven and (is_stalled or not self._is_connected))

    def look(self, elapsed: float, is_connected: bool, was_mended: bool, timed_out: bool) -> None:
        has_broken = was_mended or timed_out or (self._is_connected and not is_connected)
        self._is_connected, self._is_proven = is_connected, self._is_proven and not has_broken
        if self._is_proven:
            return
        # A connection that timed out had been silent for that long already.
        self._seconds_in_doubt = max(self._seconds_in_doubt + elapsed, self._clocks.timeout * timed_out)
        self.drops_large_packets |= has_broken and self._seconds_connected >= _STALLED_SHARE * self._clocks.timeout
        self._seconds_connected = self._seconds_connected + elapsed if is_connected and not has_broken else 0.0
        is_overdue = self._seconds_in_doubt >= self._clocks.unreachable and (has_broken or not is_connected)
        self.has_failed |= is_overdue or self.drops_large_packets
