"""Exact reductions of plain buffers, outside any round."""

from collections.abc import Sequence

import numpy as np

from psrt.compression.layout import Contribution, Layout, Run, layout_of

OPS = ("sum", "min", "max")


def reducible(dtype: str, op: str, length: int = 1) -> Layout:
    """Raises ValueError."""
    if op not in OPS:
        raise ValueError(f"op is {op!r}, but must be one of {', '.join(OPS)}")
    return layout_of(dtype, (length,), op, "none")


def combine(dtype: str, op: str, buffers: Sequence[memoryview]) -> memoryview:
    """In the order given, and in fp32 or wider. Raises ValueError."""
    layout = reducible(dtype, op, len(buffers[0]) // reducible(dtype, op).dense_bytes)
    if any(len(buffer) != layout.dense_bytes for buffer in buffers):
        raise ValueError(f"the buffers are not equally many whole {dtype} values")
    out = np.empty(layout.dense_bytes, np.uint8).data
    layout.fold(Run("", 0, 0, layout.chunks), [Contribution(buffer, 1, 0) for buffer in buffers], 1, out)
    return out
