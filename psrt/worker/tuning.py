"""Partition size and window, fitted to the link unless the user has set them."""

import collections

from psrt.config import MAX_PARTITION_BYTES, MAX_WINDOW_BYTES

_QUEUE_SECONDS = 0.05  # enough to ride out jitter, too little to overflow a switch's buffer
_PARTITIONS_PER_SERVER = 2
_SAMPLE_SECONDS = 0.1
_SAMPLE_WINDOWS = 4
# A window that is too small shows itself by filling up, and one that is too large does not. So start low.
_FIRST_RATE = 10e6
_MIN_PARTITION, _MAX_PARTITION = 32 << 10, 2 << 20


class Tuner:
    def __init__(
        self, servers: int, partition_bytes: int | None = None, credit: int | None = None, round_trip: float = 0.0
    ) -> None:
        self._servers, self._fixed_partition, self._credit = servers, partition_bytes, credit
        self._round_trip = round_trip
        # The best recent rate counts, so that waiting for a late rank does not pass for a slow link.
        self._rates: collections.deque[float] = collections.deque(maxlen=16)
        self._backlog_since: float | None = None
        self._sample_bytes, self._sample_seconds = 0, 0.0
        self._fit(_FIRST_RATE)

    def share_among(self, servers: int) -> None:
        self._servers = servers
        self._backlog_since = None  # a recovery says nothing about the link
        self._fit(max(self._rates, default=_FIRST_RATE))

    def _fit(self, rate: float) -> None:
        window = int(rate * (_QUEUE_SECONDS + 2 * self._round_trip))
        share = window // (self._servers * _PARTITIONS_PER_SERVER)
        fitted = 1 << min(max(share, _MIN_PARTITION), _MAX_PARTITION).bit_length() - 1
        self.partition_bytes = min(self._fixed_partition or fitted, MAX_PARTITION_BYTES)
        window = max(window, 2 * self.partition_bytes * self._servers)
        self.window_bytes = min(self._credit * self.partition_bytes if self._credit else window, MAX_WINDOW_BYTES)

    def delivered(self, payload_bytes: int, backlog: bool, now: float) -> None:
        """Only time with chunks waiting for the window says anything about the link."""
        if self._backlog_since is not None:
            self._sample_bytes += payload_bytes
            self._sample_seconds += now - self._backlog_since
        self._backlog_since = now if backlog else None
        windows = self._sample_bytes / self.window_bytes
        if self._sample_seconds >= _SAMPLE_SECONDS or (self._sample_seconds and windows >= _SAMPLE_WINDOWS):
            self._rates.append(self._sample_bytes / self._sample_seconds)
            self._sample_bytes, self._sample_seconds = 0, 0.0
            self._fit(max(self._rates))
