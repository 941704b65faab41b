"""How a tensor's chunks travel one way, and the conversion from some such ways to another."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from psrt import _native
from psrt._native import Format, Kind
from psrt.compression.codec import Codec
from psrt.compression.plugin import Floats, NumpyCodec, decode_blocks, encode_blocks

FLOAT32 = Format(Kind.float32)


def bytes_of(array: Floats) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


class Direction:
    def __init__(
        self, format: Format | None, item_bytes: int, length: int, chunk_length: int, codec: Codec | None = None
    ):
        """Without a format, the elements travel as they are."""
        self.format, self._length, self._chunk_length = format, length, chunk_length
        self.native = format or FLOAT32  # only floats are ever transcoded
        self.plugin = codec if isinstance(codec, NumpyCodec) and format and format.kind == Kind.opaque else None
        self.framed = bool(format and format.framed)
        self.chunk_bytes, self.total_bytes = (
            format.payload_bytes(count) if format else count * item_bytes for count in (chunk_length, length)
        )

    def most_bytes(self, first: int, end: int) -> int:
        """Exact, unless the format is framed."""
        stop = end * self.chunk_bytes
        return (stop if stop < self.total_bytes else self.total_bytes) - first * self.chunk_bytes

    def measure(self, payload: memoryview, first: int, end: int) -> int:
        """How many of the payload's first bytes hold these chunks. Raises ValueError."""
        if self.framed and self.format:
            return self.format.measure(
                payload, min(end * self._chunk_length, self._length) - first * self._chunk_length
            )
        return self.most_bytes(first, end) if end > first else 0

    def cut(self, payload: memoryview, start: int, first: int, end: int) -> memoryview:
        """Chunks `first` to `end` of a payload that begins at chunk `start`."""
        rest = payload[self.measure(payload, start, first) :] if first > start else payload
        return rest[: self.measure(rest, first, end)]


class Memory(NamedTuple):
    """csrc/cpu/kernels.h has the formula."""

    residual: Floats | None = None
    next_residual: Floats | None = None
    residual_factor: float = 1.0
    momentum: Floats | None = None
    next_momentum: Floats | None = None
    momentum_factor: float = 0.0
    look_ahead: float = 0.0
    gain: float = 1.0
    clears_sent: bool = False


# A payload, its weight, its format and its sender's stream.
Source = tuple[memoryview, float, Format, int]
# The first element at hand and their count; then what all senders have in common: stream, thc's ranges, loss scale.
Shared = tuple[int, int, int, Floats | None, float]


def plugin_source(plugin: NumpyCodec, source: Source, shared: Shared) -> Source:
    """As the kernels can read it. Raises ValueError."""
    (payload, weight, _, stream), (first, length, _, _, loss_scale) = source, shared
    return bytes_of(decode_blocks(plugin, payload, first, length, stream, loss_scale)), weight, FLOAT32, 0


def plugin_transcode(
    plugin: NumpyCodec,
    sources: Sequence[Source],
    divisor: float,
    out: memoryview,
    stream: int,
    shared: Shared,
    memory: Memory | None,
) -> int:
    """What `_native.transcode` does for the built-in formats."""
    first, length, _, _, loss_scale = shared
    x = np.empty(length, np.float32)
    _native.transcode(
        sources, divisor, bytes_of(x), FLOAT32, 0, *shared, memory and memory._replace(next_residual=None)
    )
    written = encode_blocks(plugin, x, first, stream, loss_scale, out)
    if memory and memory.next_residual is not None:
        sent = decode_blocks(plugin, out[:written], first, length, stream, loss_scale)
        with np.errstate(all="ignore"):
            np.subtract(x, sent, out=memory.next_residual)
    return written
