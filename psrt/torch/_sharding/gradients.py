"""Each machine sends a shard's owner its part of the gradient. The part of the owner's own machine is exact."""

import collections
import contextlib
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from psrt.compression.noise import noise_at, noise_table
from psrt.torch import _compat
from psrt.torch._compat import FsdpShard
from psrt.torch._lockstep.norms import BufferNorms
from psrt.torch._replica.table import Table
from psrt.torch._runtime.kept_steps import Counts
from psrt.torch._sharding.noise import ShardNoise
from psrt.torch._sharding.relays import EXACT_CODECS, Relays, part_of
from psrt.torch._sharding.rows import Rows
from psrt.worker.operation import Bucket

_BYTES_UNDER_WAY = 64 << 20  # beyond one group's, backward waits


class _Batch:
    """What holds from step to step for the shards that FSDP reduces together."""

    def __init__(self, table: Table, rows: Rows, shards: Sequence[FsdpShard], dtype: torch.dtype) -> None:
        self.parameters = parameters = [shard.parameter for shard in shards]
        shapes, (own, *others) = [shard.padded_shape for shard in shards], rows.dealing.rows
        parts = [
            part_of(table, p, dtype, shape, table.codec_of(p)) for p, shape in zip(parameters, shapes, strict=True)
        ]
        self.lengths, self.senders = [part.length for part in parts], rows.dealing.holders(own)[:0:-1]
        self.slots = table.kept_steps.slots(map(table.names.__getitem__, parameters))
        self.noise = noise_table([part.codec for part in parts], [part.shape for part in parts])
        self.is_lossy = any(part.codec.partition(":")[0] not in EXACT_CODECS for part in parts)
        self.outward = (
            Relays(table, parts, ((f"from {own} to {row}", (own, row)) for row in others)) if others else None
        )
        self.inward = Relays(table, parts, ((f"from {sender} to {own}", (sender, own)) for sender in self.senders))


class _Scatter(NamedTuple):
    batch: _Batch
    requests: list[Bucket]
    steps: Counts
    received: torch.Tensor  # a row for each other machine, on the host
    divisor: float
    nbytes: int
    stream: Any  # FSDP's, on a GPU


class Gradients:
    def __init__(self, table: Table, rows: Rows) -> None:
        self._table, self._rows, self._choice, self.noise = table, rows, table.choice, ShardNoise(table)
        self._batches: dict[tuple[object, ...], _Batch] = {}
        self._under_way: collections.deque[_Scatter] = collections.deque()
        self._streams: set[Any] = set()
        self._priorities = itertools.count(0, -1 << 16)
        self.was_lossy = False

    def _batch(self, shards: Sequence[FsdpShard], dtype: torch.dtype) -> _Batch:
        if self._choice is not self._table.choice:
            self._choice, self._batches = self._table.choice, {}
        form = dtype, *(id(shard.parameter) for shard in shards)
        if form not in self._batches:
            self._batches[form] = _Batch(self._table, self._rows, shards, dtype)
        return self._batches[form]

    def reduce(self, reduction: _compat.FsdpReduction, values: torch.Tensor, out: torch.Tensor, factor: Any) -> None:
        """If the reduction may wait, `out` gets this machine's part, and `.grad` the others' by `finish`."""
        table, batch, priority = self._table, self._batch(reduction.shards, values.dtype), next(self._priorities)
        own, steps = self._rows.reduce(reduction.name, values, factor), table.kept_steps.at(batch.slots)
        table.kept_steps.raise_to(batch.slots, steps + 1)
        received = torch.empty(len(batch.senders), len(out), dtype=values.dtype, device="cpu")
        requests = [batch.inward.start(received, priority, gives=False, wants=True, steps=steps)]
        if batch.outward:
            requests.append(batch.outward.start(own[1:], priority, gives=True, wants=False, steps=steps))
        stream = torch.cuda.current_stream(out.device) if out.is_cuda else None
        scatter = _Scatter(batch, requests, steps, received, reduction.divisor, own.nbytes, stream)
        self.was_lossy = batch.is_lossy or self.was_lossy
        self.noise.before_adding(batch.parameters)
        if not reduction.may_wait:
            out.copy_(self._from_others(scatter).to(out.device).add_(own[0]))
            return
        out.copy_(own[0])
        while self._under_way and scatter.nbytes + sum(each.nbytes for each in self._under_way) > _BYTES_UNDER_WAY:
            self._add(self._under_way.popleft())
        self._under_way.append(scatter)

    def _from_others(self, scatter: _Scatter) -> torch.Tensor:
        batch, received = scatter.batch, scatter.received
        self._table.engine.wait(scatter.requests)
        if self.noise.is_on and batch.noise.any():
            energies = BufferNorms.read([BufferNorms(row, batch.lengths) for row in received])
            energy = np.reshape(energies, (len(received), -1)).sum(0) / scatter.divisor**2
            self.noise.add(batch.parameters, noise_at(batch.noise, scatter.steps), energy)
        total = received[0].to(torch.promote_types(received.dtype, torch.float32))
        for row in received[1:]:
            total += row
        return total

    @torch.no_grad()
    def _add(self, scatter: _Scatter) -> None:
        total, batch = self._from_others(scatter), scatter.batch
        gradients = [_compat.local_part(parameter.grad) for parameter in batch.parameters]  # type: ignore[arg-type]
        with torch.cuda.stream(scatter.stream) if scatter.stream else contextlib.nullcontext():
            parts = (total if scatter.divisor == 1 else total.div_(scatter.divisor)).to(gradients[0].device)
            padded = zip(parts.split(batch.lengths), gradients, strict=True)
            _compat.add_each([part[: gradient.numel()].view_as(gradient) for part, gradient in padded], gradients)
        if scatter.stream:
            self._streams.add(scatter.stream)

    def finish(self) -> None:
        """When backward ends."""
        while self._under_way:
            self._add(self._under_way.popleft())
        while self._streams:
            stream = self._streams.pop()
            torch.cuda.current_stream(stream.device).wait_stream(stream)
        self.noise.after_backward()

    def discard(self) -> None:
        """What a backward pass that failed has left."""
        while self._under_way:
            self._table.engine.wait(self._under_way.popleft().requests)
