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
        self.plugin = codec if isinstance(codec, NumpyCodec) and format and format.kind == Kind.opaque else None
        self.framed = bool(format and format.framed)
        self.chunk_bytes, self.total_bytes = (
            format.payload_bytes(count) if format else count * item_bytes for count in (chunk_length, length)
        )

    def most_bytes(self, first: int, end: int) -> int:
        """Exact, unless the format is framed."""
        return min(end * self.chunk_bytes, self.total_bytes) - first * self.chunk_bytes

    def measure(self, payload: memoryview, first: int, end: int) -> int:
        """How many of the payload's first bytes hold these chunks. Raises ValueError."""
        if self.format and self.framed:
            return self.format.measure(
                payload, min(end * self._chunk_length, self._length) - first * self._chunk_length
            )
        return self.most_bytes(first, end) if end > first else 0

    def cut(self, payload: memoryview, start: int, first: int, end: int) -> memoryview:
        """Chunks `first` to `end` of a payload that begins at chunk `start`."""
        rest = payload[self.measure(payload, start, first) :]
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


class Coded(NamedTuple):
    payload: memoryview
    direction: Direction
    stream: int = 0
    weight: float = 1.0


class Shared(NamedTuple):
    """The elements at hand, and what all senders of their round have in common."""

    first: int
    length: int
    stream: int
    ranges: Floats | None
    loss_scale: float


def _native_source(source: Coded, shared: Shared) -> tuple[memoryview, float, Format, int]:
    payload, direction, stream, weight = source
    if direction.plugin:
        decoded = decode_blocks(direction.plugin, payload, shared.first, shared.length, stream, shared.loss_scale)
        return bytes_of(decoded), weight, FLOAT32, 0
    assert direction.format is not None
    return payload, weight, direction.format, stream


def transcode(
    sources: Sequence[Coded], divisor: float, out: Coded, shared: Shared, memory: Memory | None = None
) -> int:
    """Encodes the sources' weighted sum over `divisor`, and returns the bytes written. Raises ValueError."""
    inputs = [_native_source(source, shared) for source in sources]
    plugin, format = out.direction.plugin, out.direction.format
    assert format is not None
    if plugin is None:
        return _native.transcode(inputs, divisor, out.payload, format, out.stream, *shared, memory)
    x = np.empty(shared.length, np.float32)
    _native.transcode(inputs, divisor, bytes_of(x), FLOAT32, 0, *shared, memory and memory._replace(next_residual=None))
    written = encode_blocks(plugin, x, shared.first, out.stream, shared.loss_scale, out.payload)
    if memory and memory.next_residual is not None:
        sent = decode_blocks(plugin, out.payload[:written], shared.first, shared.length, out.stream, shared.loss_scale)
        with np.errstate(all="ignore"):
            np.subtract(x, sent, out=memory.next_residual)
    return written
