"""Shards that lie end to end, each of which one rank encodes and others decode."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from psrt.compression.codec import Codec
from psrt.compression.layout import RELAY, layout_of
from psrt.compression.rules import applied_spec
from psrt.compression.state import UNKNOWN_SCALE
from psrt.protocol.messages import TensorSpec
from psrt.torch._replica.table import Table
from psrt.torch._runtime import residents
from psrt.torch._runtime.buffers import bytes_of, on_host
from psrt.torch._runtime.kept_steps import Counts
from psrt.worker.operation import Bucket, TensorList
from psrt.worker.resident import Resident

EXACT_CODECS = "none", "sparse"
EIGHT_BITS = "quant:bits=8,rounding=nearest"
_TYPICAL_SHAPE = 1024, 1024


class Part(NamedTuple):
    """Of a row."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    codec: str = "none"

    @property
    def length(self) -> int:
        return math.prod(self.shape)


def part_of(table: Table, parameter: torch.Tensor, dtype: torch.dtype, shape: Sequence[int], codec: Codec) -> Part:
    """A shard is compressed if its whole parameter would be."""
    name, least = str(dtype).removeprefix("torch."), table.min_bytes if parameter.dim() > 1 else math.inf
    return Part(table.own_name(parameter), name, tuple(shape), applied_spec(codec, name, parameter.numel(), least))


def codec_of_differences(of_gradients: Codec) -> str:
    """It needs no random draws, since what it leaves out is sent later. An unchanged weight stays as it is."""
    if of_gradients.name in EXACT_CODECS:
        return "none"
    bits = 8 * layout_of("float32", _TYPICAL_SHAPE, RELAY, of_gradients.spec).total_bytes / math.prod(_TYPICAL_SHAPE)
    return EIGHT_BITS if bits >= 8 else "quant:bits=4,rounding=nearest"


class Relays:
    """The same parts for each of several rows. A row is given by the words that end its names, and by its ranks."""

    def __init__(self, table: Table, parts: Sequence[Part], rows: Iterable[tuple[str, Iterable[int]]]) -> None:
        self._table, self._rows = table, [(words, tuple(sorted(ranks))) for words, ranks in rows]
        self._codecs = frozenset((part.codec, part.dtype) for part in parts)
        tensors = [
            TensorSpec(f"{table.holders_prefix}/{name} {words}", dtype, shape, RELAY, codec, ranks)
            for words, ranks in self._rows
            for name, dtype, shape, codec in parts
        ]
        self._tensors, self._count = TensorList(tensors), len(tensors)

    def start(
        self, values: torch.Tensor, priority: int, gives: bool, wants: bool, steps: Counts | None = None
    ) -> Bucket:
        """`steps` has a value for each part, for random draws. A rank that wants the result passes host memory."""
        engine = self._table.engine
        accelerator = None if wants else residents.accelerator_for(engine, values.device)
        if accelerator and residents.can_stay(values):
            is_lossy = any(codec != "none" for codec, _ in self._codecs)
            memory: memoryview | Resident = accelerator.hold(
                values, values, is_lossy and accelerator.kernels.allows(self._codecs)
            )
        else:
            memory = bytes_of(on_host(values))
        steps = np.zeros(self._count, np.int64) if steps is None else np.tile(steps, len(self._rows))
        bucket = Bucket(self._tensors, memory, priority, steps, UNKNOWN_SCALE, False, gives, wants)
        bucket.ticket.timeout = self._table.holders.timeout or 0.0
        engine.submit([bucket])
        return bucket
