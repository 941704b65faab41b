"""This rank's rows of its machine's copy of one group's weights, and the updates that all machines apply alike."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from psrt.compression.spec import parse_spec
from psrt.torch import _compat
from psrt.torch._compat import FsdpShard
from psrt.torch._replica.table import Table
from psrt.torch._sharding.changes import Change
from psrt.torch._sharding.relays import Part, Relays, part_of
from psrt.torch._sharding.rows import Dealing
from psrt.worker.operation import Bucket

CodecOf = Callable[[torch.Tensor], str]  # of a parameter's differences


class Update(NamedTuple):
    requests: list[Bucket]
    landings: list[Callable[[], None]]  # for once those are done
    nbytes: int


class _Way(NamedTuple):
    """Of some of the group's shards: exactly, or as differences."""

    names: list[str]
    lengths: list[int]
    own: Relays
    others: Relays | None
    in_copy: list[torch.Tensor]


class GroupCopy:
    def __init__(self, table: Table, dealing: Dealing, name: str, shards: Mapping[str, FsdpShard], rank: int) -> None:
        """`rank` is among the groups, the first of which travels first."""
        self._table, self._dealing, self.name, self.shards, self._priority = table, dealing, name, shards, -rank << 16
        self.dtypes = {key: shard.gathered_dtype for key, shard in shards.items()}
        self._sizes = [shard.padded.numel() * shard.gathered_dtype.itemsize for shard in shards.values()]
        self._starts = dict(zip(shards, itertools.accumulate([0, *self._sizes]), strict=False))
        self.row_bytes = sum(self._sizes)
        self.memory = torch.empty(0)
        self._bytes: dict[str, torch.Tensor] = {}
        self._ways: dict[tuple[object, ...], tuple[_Way | None, _Way | None]] = {}

    @property
    def nbytes(self) -> int:
        return self._dealing.width * self.row_bytes

    @torch.inference_mode(False)
    def allocate(self) -> None:
        self.memory = torch.zeros(self._dealing.width, self.row_bytes, dtype=torch.uint8, device="cpu")
        self._bytes = dict(zip(self.shards, self.memory[: len(self._dealing.rows)].split(self._sizes, 1), strict=True))
        self._ways = {}

    def free(self) -> None:
        self.memory, self._bytes, self._ways = torch.empty(0), {}, {}

    def forget_codecs(self) -> None:
        self._ways = {}

    def own_bytes(self, name: str) -> torch.Tensor:
        return self._bytes[name][0]

    def may_lag(self, name: str) -> bool:
        return self.shards[name].parameter.requires_grad or not self.own_bytes(name).equal(
            self._bytes_of_shard(name).cpu()
        )

    def _part(self, name: str, codec_of: CodecOf) -> Part | None:
        """None if it travels exactly. Where dtypes are mixed, a shard may lie unaligned."""
        shard, dtype = self.shards[name], self.dtypes[name]
        if self._starts[name] % dtype.itemsize or self.row_bytes % dtype.itemsize or not dtype.is_floating_point:
            return None
        codec = parse_spec(codec_of(shard.parameter))
        part = part_of(self._table, shard.parameter, torch.float32, shard.padded_shape, codec)
        return None if part.codec == "none" or dtype.itemsize == 1 else part

    def _way(self, parts: Sequence[Part], in_copy: dict[str, torch.Tensor]) -> _Way | None:
        if not in_copy:
            return None
        own, *others = ((f"of {row}", self._dealing.holders(row)) for row in self._dealing.rows)
        relays = Relays(self._table, parts, [own]), Relays(self._table, parts, others) if others else None
        return _Way(list(in_copy), [view.shape[1] for view in in_copy.values()], *relays, list(in_copy.values()))

    @torch.inference_mode(False)
    def _ways_for(self, changes: tuple[int, ...], codec_of: CodecOf) -> tuple[_Way | None, _Way | None]:
        if changes not in self._ways:
            changed = {name: change for name, change in zip(self.shards, changes, strict=True) if change}
            stepped = (name for name, change in changed.items() if change == Change.STEPPED)
            parts = {name: part for name in stepped if (part := self._part(name, codec_of))}
            exact = {name: self._bytes[name] for name in changed if name not in parts}
            whole = Part(f"(exact weights of {self.name})", "bytes", (sum(view.shape[1] for view in exact.values()),))
            typed = {name: self._bytes[name].view(self.dtypes[name]) for name in parts}
            self._ways = dict(list(self._ways.items())[-3:])
            self._ways[changes] = self._way([whole], exact), self._way(list(parts.values()), typed)
        return self._ways[changes]

    def _bytes_of_shard(self, name: str) -> torch.Tensor:
        return self.shards[name].padded.to(self.dtypes[name]).view(torch.uint8)

    @torch.no_grad()
    def start(self, changes: tuple[int, ...], codec_of: CodecOf, own_bytes: Mapping[str, torch.Tensor] = {}) -> Update:
        """All ranks pass the same `changes`. This rank sends any `own_bytes` in place of its shards'."""
        update, (exact, differences) = Update([], [], 0), self._ways_for(changes, codec_of)
        if exact:
            own = torch.cat([own_bytes[name] if own_bytes else self._bytes_of_shard(name) for name in exact.names])
            update = self._send(update, exact, own.cpu(), _compat.copy_each)
        if differences:
            own = torch.cat([self.shards[name].padded for name in differences.names]).cpu()
            own = (own - torch.cat([view[0] for view in differences.in_copy])).float()
            update = self._send(update, differences, own, _compat.add_each)
        return update

    def _send(self, update: Update, way: _Way, own: torch.Tensor, apply: Callable[..., None]) -> Update:
        rows = own.new_empty(len(self._dealing.rows), len(own))
        rows[0] = own
        requests = [way.own.start(rows[0], self._priority, gives=True, wants=True)]
        if way.others:
            requests.append(way.others.start(rows[1:], self._priority, gives=False, wants=True))
        landing = functools.partial(apply, list(rows.split(way.lengths, 1)), way.in_copy)
        return Update(update.requests + requests, [*update.landings, landing], update.nbytes + rows.nbytes)

    def finish(self, update: Update) -> None:
        self._table.engine.wait(update.requests)
        for landing in update.landings:
            landing()
