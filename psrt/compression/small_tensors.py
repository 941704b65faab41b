"""The size below which tensors stay exact, where it follows from what they cost."""

import math
from collections import Counter
from collections.abc import Iterable

from psrt.compression.codec import Codec
from psrt.compression.layout import layout_of
from psrt.compression.rules import applied_spec
from psrt.config import Config

_THRESHOLDS = [Config.min_compress_bytes >> halvings for halvings in range(7)]
_AFFORDABLE = 1.1  # times the fewest bytes that any threshold gives

Tensor = tuple[str, tuple[int, ...], Codec]  # dtype, shape and codec


def bytes_sent(tensors: Iterable[Tensor], min_bytes: int) -> int:
    total = 0
    for (dtype, shape, codec), count in Counter(tensors).items():
        spec = applied_spec(codec, dtype, math.prod(shape), min_bytes if len(shape) > 1 else math.inf)
        total += count * layout_of(dtype, shape, "mean", spec).total_bytes
    return total


def min_bytes_by_cost(tensors: list[Tensor], config: Config) -> int:
    """Small matrices stay exact while that is cheap. It depends on no timing, so runs repeat."""
    if config.fixes_min_compress_bytes:
        return config.min_compress_bytes
    sent = {threshold: bytes_sent(tensors, threshold) for threshold in _THRESHOLDS}
    return next(threshold for threshold in _THRESHOLDS if sent[threshold] <= _AFFORDABLE * min(sent.values()))
