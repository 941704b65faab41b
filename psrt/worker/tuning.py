"""Partition size and window, fitted to the link unless the user has set them."""

import collections

from psrt.config import MAX_PARTITION_BYTES, MAX_WINDOW_BYTES

_QUEUE_SECONDS = 0.03  # enough to ride out jitter, too little to overflow a switch's buffer
_PARTITIONS_PER_SERVER = 4
_SAMPLE_SECONDS = 0.1
_FIRST_RATE = 125e6
_MIN_PARTITION, _MAX_PARTITION = 32 << 10, 2 << 20


class Tuner:
    def __init__(
        self, servers: int, partition_bytes: int | None = None, credit: int | None = None, round_trip: float = 0.0
    ) -> None:
        self._servers, self._fixed_partition, self._credit = servers, partition_bytes, credit
        self._round_trip = round_trip
        # The best recent rate counts, so that waiting for a late rank does not pass for a slow link.
        self._rates: collections.deque[float] = collections.deque(maxlen=8)
        self._sample_start: float | None = None
        self._sample_bytes = 0
        self._fit(_FIRST_RATE)

    def _fit(self, rate: float) -> None:
        window = int(rate * (_QUEUE_SECONDS + 2 * self._round_trip))
        in_flight = self._servers * _PARTITIONS_PER_SERVER
        fitted = 1 << min(max(window // in_flight, _MIN_PARTITION), _MAX_PARTITION).bit_length() - 1
        self.partition_bytes = min(self._fixed_partition or fitted, MAX_PARTITION_BYTES)
        window = max(window, self.partition_bytes * in_flight // 2)
        self.window_bytes = min(self._credit * self.partition_bytes if self._credit else window, MAX_WINDOW_BYTES)

    def delivered(self, payload_bytes: int, backlog: bool, now: float) -> None:
        """Only time with chunks waiting for the window says anything about the link."""
        if not backlog:
            self._sample_start = None
        elif self._sample_start is None:
            self._sample_start, self._sample_bytes = now, 0
        else:
            self._sample_bytes += payload_bytes
            if now - self._sample_start >= _SAMPLE_SECONDS:
                self._rates.append(self._sample_bytes / (now - self._sample_start))
                self._sample_start, self._sample_bytes = now, 0
                self._fit(max(self._rates))
