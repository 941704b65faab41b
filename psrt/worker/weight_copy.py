"""A worker's copy of the weights that the servers hold, as a state machine."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from psrt.compression.changes import with_change
from psrt.compression.layout import Layout, Run, layout_of
from psrt.compression.state import UNKNOWN_SCALE, StateStore
from psrt.errors import ProtocolError
from psrt.protocol import wire
from psrt.protocol.messages import TensorSpec
from psrt.protocol.pace_messages import Change, Part, Seed, Weights
from psrt.transport.bulk import NO_PAYLOAD, new_buffer

_SHARDS = 32
_MIN_SHARD_BYTES, _MAX_SHARD_BYTES = 1 << 18, 1 << 22

Encoded = list[tuple[tuple[Part, ...], memoryview]]  # by shard


class Outgoing(NamedTuple):
    server: int
    message: Seed | Change
    payload: memoryview


class _Shard(NamedTuple):
    elements: slice  # of all tensors, end to end
    runs: list[tuple[TensorSpec, int, int]]


def _layout(tensor: TensorSpec) -> Layout:
    return layout_of(tensor.dtype, tensor.shape, "sum", tensor.codec)


def _cut(tensors: Sequence[TensorSpec]) -> Iterator[_Shard]:
    """Small tensors share a shard, and large ones are cut between chunks."""
    total = sum(_layout(tensor).dense_bytes for tensor in tensors)
    shard_bytes = min(max(total // _SHARDS, _MIN_SHARD_BYTES), _MAX_SHARD_BYTES)
    start = stop = 0
    runs = []
    for tensor in tensors:
        layout, first = _layout(tensor), 0
        while first < layout.chunks and layout.length:
            room = shard_bytes // layout.item_bytes - (stop - start)
            end = min(layout.chunks, first + math.ceil(room / layout.chunk_length))
            span = layout.elements(first, end)
            runs.append((tensor, first, end))
            first, stop = end, stop + span.stop - span.start
            if span.stop - span.start >= room:
                yield _Shard(slice(start, stop), runs)
                start, runs = stop, []
    if runs:
        yield _Shard(slice(start, stop), runs)


class WeightCopy:
    def __init__(self, name: str, run: int, rank: int, size: int, tensors: Sequence[TensorSpec], values: NDArray[Any]):
        """`values` holds the tensors end to end, and is kept up to date. `run` rises with each new copy of a name."""
        self.values = values
        self._name, self._run, self._rank = name, run, rank
        self._shards = list(_cut(tensors))
        self._counts = [(0,) * size] * len(self._shards)
        self._generation: tuple[int, ...] = ()
        self._servers: Sequence[int] = ()
        self._request = self._ordinal = 0
        self._unanswered: dict[int, tuple[tuple[Part, ...], memoryview]] = {}

    @property
    def settled(self) -> bool:
        return not self._unanswered

    @property
    def changes(self) -> int:
        """How many changes, of all ranks, every shard of the copy holds."""
        return min(map(sum, self._counts), default=0)

    def encode(self, change: NDArray[Any], step: int, states: StateStore) -> Encoded:
        """Safe on any thread."""
        encoded = []
        for shard in self._shards:
            dense, parts, length = change[shard.elements].view(np.uint8).data, [], 0
            out = new_buffer(sum(_layout(tensor).at(step).up.most_bytes(*run) for tensor, *run in shard.runs))
            for tensor, first, end in shard.runs:
                layout, state = _layout(tensor).at(step), None
                if layout.codec.stateful:
                    lengths = layout.codec.state_lengths(tensor.shape, layout.phase)
                    state = states.begin(tensor.name, step, UNKNOWN_SCALE, lengths)
                span = layout.elements(first, end)
                dense_bytes = (span.stop - span.start) * layout.item_bytes
                room = out[length : length + layout.up.most_bytes(first, end)]
                run = Run(tensor.name, step, first, end, state)
                length += layout.encode(run, [dense[:dense_bytes]], self._rank, room)
                dense = dense[dense_bytes:]
                parts.append(Part(wire.pack_tensor(tensor), step, first, end))
            encoded.append((tuple(parts), out[:length]))
        return encoded

    def exchange(self, change: Encoded | None) -> list[Outgoing]:
        """Asks for the current weights, with `change` added if there is one."""
        self._request += 1
        self._ordinal += change is not None
        self._unanswered = dict(enumerate(change or [((), NO_PAYLOAD)] * len(self._shards)))
        return [self._change(shard) for shard in self._unanswered]

    def on_epoch(self, epoch: int, ranks: Sequence[int], servers: Sequence[int]) -> list[Outgoing]:
        """From here on the old owners are ignored, so that the copy that this offers stays the newest seen."""
        self._generation, self._servers = (self._run, epoch), servers
        messages = []
        for index, shard in enumerate(self._shards):
            values = self.values[shard.elements].copy()
            seed = Seed(self._name, self._generation, index, tuple(ranks), self._counts[index], values.dtype.name)
            messages.append(Outgoing(self._owner(index), seed, values.view(np.uint8).data))
        return messages + [self._change(shard) for shard in self._unanswered]

    def on_weights(self, message: Weights, payload: memoryview) -> None:
        current = (message.generation, message.request) == (self._generation, self._request)
        if current and message.shard in self._unanswered:
            target = self.values[self._shards[message.shard].elements]
            expected = target.nbytes if message.added is None else sum(added.length for added in message.added)
            if len(payload) != expected:
                raise ProtocolError(f"a shard of {self._name} has {len(payload)} bytes, not {expected}")
            if message.added is None:
                target[:] = np.frombuffer(payload, target.dtype)
            for sender, parts, length in message.added or ():
                try:
                    target[:] = with_change(target, wire.unpack_parts(parts), payload[:length], sender)
                    payload = payload[length:]
                except ValueError as error:
                    raise ProtocolError(f"a change to {self._name} is corrupt: {error}") from None
            self._counts[message.shard] = message.counts
            del self._unanswered[message.shard]

    def _owner(self, shard: int) -> int:
        return self._servers[shard % len(self._servers)]

    def _change(self, shard: int) -> Outgoing:
        parts, payload = self._unanswered[shard]
        change = Change(
            self._name, self._generation, shard, self._request, self._ordinal, parts, sum(self._counts[shard])
        )
        return Outgoing(self._owner(shard), change, payload)
