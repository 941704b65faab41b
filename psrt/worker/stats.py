"""What a worker has moved, and how long it took."""

import dataclasses
from dataclasses import dataclass

from psrt import _native


@dataclass
class Stats:
    """One rank's totals since `init()`. Subtract an earlier reading to get those of an interval."""

    steps: int = 0  # backward passes whose gradients were exchanged
    bytes_sent: int = 0  # to servers, with psrt's headers, by TCP or shared memory
    bytes_received: int = 0
    dense_bytes_sent: int = 0  # what the payloads sent would have weighed uncompressed
    shared_memory_bytes_sent: int = 0  # the part of `bytes_sent` that bypassed TCP
    encode_seconds: float = 0.0  # CPU time of psrt's threads, which overlaps with backward
    decode_seconds: float = 0.0
    wait_seconds: float = 0.0  # time that the caller spent blocked on results

    def __sub__(self, earlier: "Stats") -> "Stats":
        return Stats(**{name: value - getattr(earlier, name) for name, value in dataclasses.asdict(self).items()})


class Meter:
    """The running totals, most of which native threads keep."""

    def __init__(self) -> None:
        self.counters, self.steps, self.wait_seconds = _native.Counters(), 0, 0.0

    def read(self) -> Stats:
        return Stats(self.steps, *self.counters.read(), self.wait_seconds)
