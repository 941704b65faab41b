"""A change of asynchronous training, which a server and every worker must add to the same bits."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from psrt.compression.layout import Run, layout_of

Part = tuple[str, tuple[int, ...], str, int, int, int]  # a tensor's name, shape, codec, step, first and end chunks


def with_change(values: NDArray[Any], parts: Sequence[Part], payload: memoryview, sender: int) -> NDArray[Any]:
    """A new array. Raises ValueError."""
    decoded = _decoded(parts, payload, sender, values)
    with np.errstate(all="ignore"):
        return np.add(values, decoded, out=decoded)


def _decoded(parts: Sequence[Part], payload: memoryview, rank: int, like: NDArray[Any]) -> NDArray[Any]:
    values = np.empty_like(like)
    room = values.view(np.uint8).data
    for name, shape, codec, step, first, end in parts:
        layout = layout_of(like.dtype.name, shape, "sum", codec).at(step)
        if not 0 <= first < end <= layout.chunks or layout.codec.per_rank:
            raise ValueError(f"{name!r} has no chunks {first} to {end} that one round could carry")
        span = layout.elements(first, end)
        length, dense_bytes = layout.up.measure(payload, first, end), (span.stop - span.start) * like.itemsize
        if length > len(payload) or dense_bytes > len(room):
            raise ValueError(f"{name!r} does not fit")
        layout.decode_push(Run(name, step, first, end), payload[:length], rank, room[:dense_bytes])
        payload, room = payload[length:], room[dense_bytes:]
    if len(payload) or len(room):
        raise ValueError("its parts do not cover the shard")
    return values
