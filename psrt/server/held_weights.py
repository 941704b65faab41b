"""The weights of asynchronous training: workers' changes in, the current weights out."""

import collections
import itertools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from psrt.compression.changes import with_change
from psrt.errors import ProtocolError
from psrt.protocol import wire
from psrt.protocol.pace_messages import Added, Change, Seed, Weights

MAX_SHARDS = 1 << 18
_MOST_RECENT = 256


class Answer(NamedTuple):
    rank: int
    message: Weights
    payload: memoryview


@dataclass
class _Shard:
    unheard: set[int] | None = None  # ranks whose copies are still to come
    counts: list[int] = field(default_factory=list)
    values: NDArray[Any] = field(default_factory=lambda: np.empty(0))
    waiting: dict[int, tuple[Change, memoryview]] = field(default_factory=dict)
    recent: collections.deque[tuple[Added, bytes]] = field(default_factory=collections.deque)

    def remember(self, added: Added, payload: memoryview) -> None:
        """The latest changes, as many as are smaller than the values."""
        if added.length >= self.values.nbytes:
            return self.recent.clear()
        self.recent.append((added, bytes(payload)))
        excess = sum(each.length for each, _ in self.recent) - self.values.nbytes
        while excess >= 0 or len(self.recent) > _MOST_RECENT:
            excess -= self.recent.popleft()[0].length


class HeldWeights:
    """A shard starts from the newest copy that any worker holds, and takes no change until all have offered theirs.

    Copies are states of one history, so the newest has every change that was ever answered. Its counts tell
    which of the unanswered ones it has too.
    """

    def __init__(self) -> None:
        self._models: dict[str, tuple[tuple[int, ...], dict[int, _Shard]]] = {}

    def handle(self, rank: int, message: Seed | Change, payload: memoryview) -> list[Answer]:
        """Raises ProtocolError."""
        shard = self._shard(message)
        if shard is None:
            return []
        if isinstance(message, Seed):
            self._seed(shard, rank, message, payload)
        elif rank not in shard.waiting or shard.waiting[rank][0].request < message.request:
            shard.waiting[rank] = message, payload
        if shard.unheard is None or shard.unheard:
            return []
        waiting, shard.waiting = shard.waiting, {}
        return [self._answer(shard, sender, *request) for sender, request in waiting.items()]

    def forget(self, name: str) -> None:
        self._models.pop(name, None)

    def _shard(self, message: Seed | Change) -> _Shard | None:
        if message.name not in self._models or self._models[message.name][0] < message.generation:
            self._models[message.name] = message.generation, {}
        generation, shards = self._models[message.name]
        if message.generation < generation:
            return None
        if message.shard not in shards:
            if sum(len(held) for _, held in self._models.values()) >= MAX_SHARDS:
                raise ProtocolError(f"more than {MAX_SHARDS} shards of weights")
            shards[message.shard] = _Shard()
        return shards[message.shard]

    def _seed(self, shard: _Shard, rank: int, seed: Seed, payload: memoryview) -> None:
        if seed.dtype not in ("float32", "float64") or len(payload) % np.dtype(seed.dtype).itemsize:
            raise ProtocolError(f"a shard of {seed.name} is not whole fp32 or fp64 values")
        first = shard.unheard is None
        if shard.unheard is None:
            shard.unheard = set(seed.ranks)
        if rank in shard.unheard and (first or sum(seed.counts) > sum(shard.counts)):
            shard.counts, shard.values = list(seed.counts), np.frombuffer(payload, seed.dtype).copy()
        shard.unheard.discard(rank)

    def _answer(self, shard: _Shard, rank: int, change: Change, payload: memoryview) -> Answer:
        if rank >= len(shard.counts):
            raise ProtocolError(f"rank {rank} does not train {change.name}")
        if change.parts and change.ordinal > shard.counts[rank]:
            try:
                # A new array, since earlier answers may still be on their way out of the old one.
                shard.values = with_change(shard.values, wire.unpack_parts(change.parts), payload, rank)
            except ValueError as error:
                raise ProtocolError(f"a change to {change.name} is corrupt: {error}") from None
            shard.counts[rank] = change.ordinal
            shard.remember(Added(rank, change.parts, len(payload)), payload)
        weights = Weights(change.name, change.generation, change.shard, change.request, tuple(shard.counts))
        if not 0 <= (lacking := sum(shard.counts) - change.held) <= len(shard.recent):
            return Answer(rank, weights, shard.values.view(np.uint8).data)
        missed = list(itertools.islice(shard.recent, len(shard.recent) - lacking, None))
        added, payloads = tuple(each for each, _ in missed), b"".join(its_bytes for _, its_bytes in missed)
        return Answer(rank, weights._replace(added=added), memoryview(payloads))
