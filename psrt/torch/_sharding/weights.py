"""Serves FSDP's gathers from a copy in each machine's host memory, which follows the shards when they have changed."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from psrt.tables import size
from psrt.torch._compat import FsdpGroup
from psrt.torch._replica.table import Table
from psrt.torch._runtime import host_memory
from psrt.torch._sharding.changes import Change, Changes
from psrt.torch._sharding.group_copy import GroupCopy, Update
from psrt.torch._sharding.relays import EIGHT_BITS, codec_of_differences
from psrt.torch._sharding.rows import Rows

BYTES_AHEAD = 32 << 20  # of updates for groups that FSDP has yet to ask for
_SHARE_OF_FREE_MEMORY = 0.5


class Weights:
    def __init__(self, table: Table, rows: Rows, groups: Sequence[FsdpGroup]) -> None:
        self._table, self._rows, self._choice = table, rows, table.choice
        self._groups = {group.key: (rank, group) for rank, group in enumerate(groups)}
        self._copies = {key: self._new_copy(key) for key in self._groups}
        self._changes = Changes({name: shard for copy in self._copies.values() for name, shard in copy.shards.items()})
        self._is_allocated = self._is_too_large = False
        self._digests: dict[str, int] = {}  # at the latest look
        self._due: dict[object, tuple[int, ...]] = {}  # by group: the changes that have yet to leave
        self._under_way: dict[object, Update] = {}
        self._loaded: Mapping[str, Any] | None = None

    def _new_copy(self, key: object) -> GroupCopy:
        rank, group = self._groups[key]
        shards = {self._table.own_name(shard.parameter): shard for shard in group.shards}
        return GroupCopy(self._table, self._rows.dealing, f"group {rank}", shards, rank)

    def _vote(self, what: str, numbers: Sequence[int]) -> list[int]:
        return self._table.holders.vote(f"{self._table.holders_prefix}/({what})", numbers).wait()

    def _allocate(self) -> None:
        needed = len(self._rows.dealing.neighbours) * sum(copy.nbytes for copy in self._copies.values())
        free = host_memory.available_bytes()
        is_too_large, needed, lacking = self._vote("memory", [needed > _SHARE_OF_FREE_MEMORY * free, needed, -free])
        self._is_too_large = bool(is_too_large)
        if self._is_too_large:
            self._table.announce(
                f"a copy of the weights would take {size(needed)} of a host's memory, and one has only "
                f"{size(-lacking)} free, so every gather crosses the network, at 8 bits if the codec is lossy"
            )
            return
        self._table.announce(f"each machine keeps a copy of the weights in {size(needed)} of host memory")
        for copy in self._copies.values():
            copy.allocate()
        self._is_allocated = True

    def free(self) -> None:
        self._finish_all()
        for copy in self._copies.values():
            copy.free()
        self._changes.followed, self._changes.stepped, self._is_allocated = {}, {}, False

    def _codec_of(self, parameter: torch.Tensor) -> str:
        spec = codec_of_differences(self._table.codec_of(parameter))
        return EIGHT_BITS if self._is_too_large and spec != "none" else spec

    def look(self, keys: Iterable[object]) -> None:
        """Every rank calls it at the same point. The ranks agree on what has changed in these groups."""
        self._finish_all()
        if not (self._is_allocated or self._is_too_large):
            self._allocate()
        self._follow_settings()
        if self._loaded is not None:
            self._restore()
        copies = {key: self._copies[key] for key in keys}
        names = [name for copy in copies.values() for name in copy.shards]
        if self._is_too_large:
            floats = (
                n
                for copy in copies.values()
                for n, shard in copy.shards.items()
                if shard.padded.itemsize > 1 and shard.padded.is_floating_point()
            )
            exact = set(self._changes.not_finite(list(floats)))
            own = [Change.EDITED if name in exact else Change.STEPPED for name in names]
        else:
            digests, own = self._changes.look(names)
            self._digests |= digests
        changes = iter(self._vote("changed weights", own))
        self._due |= {key: tuple(itertools.islice(changes, len(copy.shards))) for key, copy in copies.items()}

    def _follow_settings(self) -> None:
        for key, copy in self._copies.items():
            if self._choice is not self._table.choice:
                copy.forget_codecs()
            if any(shard.gathered_dtype != copy.dtypes[name] for name, shard in copy.shards.items()):
                self._copies[key] = self._new_copy(key)
                self._copies[key].allocate() if self._is_allocated else None
                self._changes.forget(copy.shards)
        self._choice = self._table.choice

    def gather(self, key: object, out: torch.Tensor) -> None:
        copy = self._copies[key]
        if self._is_too_large:
            copy.allocate()
            copy.finish(copy.start(self._due[key], self._codec_of))
            self._rows.gather(copy.name, copy.memory, out)
            return copy.free()
        if key in self._due:
            self._start(key)
        while (
            self._due and sum(each.nbytes for other, each in self._under_way.items() if other is not key) < BYTES_AHEAD
        ):
            self._start(next(iter(self._due)))
        if key in self._under_way:
            self._finish(key)
        self._rows.gather(copy.name, copy.memory, out)

    def _start(self, key: object) -> None:
        copy = self._copies[key]
        self._under_way[key] = copy.start(self._due.pop(key), self._codec_of)
        self._changes.stepped |= {name: self._digests[name] for name in copy.shards}

    def _finish(self, key: object) -> None:
        copy = self._copies[key]
        copy.finish(self._under_way.pop(key))
        self._changes.followed |= {name: self._digests[name] for name in copy.shards}

    def _finish_all(self) -> None:
        """What has not left is found again."""
        for key in list(self._under_way):
            self._finish(key)
        self._due = self._due if self._is_too_large else {}

    def state_dict(self) -> dict[str, Any]:
        """This rank's own shards as the copy has them, where that may differ from the weights."""
        if self._loaded is not None or not self._is_allocated:
            return dict(self._loaded or {})
        followed, stepped = self._changes.followed, self._changes.stepped
        return {
            name: {"bytes": copy.own_bytes(name).clone(), "followed": followed[name], "stepped": stepped.get(name, -1)}
            for copy in self._copies.values()
            for name in copy.shards
            if name in followed and copy.may_lag(name)
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Every rank calls it. It takes effect at the next look."""
        self._loaded = state

    def _restore(self) -> None:
        loaded, self._loaded = self._loaded or {}, None
        if self._is_too_large:
            return
        self._changes.forget(list(self._changes.followed))
        sizes = {name: len(copy.own_bytes(name)) for copy in self._copies.values() for name in copy.shards}
        unfit = self._vote(
            "saved copy", [name not in loaded or len(loaded[name]["bytes"]) != sizes[name] for name in sizes]
        )
        fit = {name: loaded[name] for name, is_unfit in zip(sizes, unfit, strict=True) if not is_unfit}
        for copy in self._copies.values():
            if own := {name: fit[name]["bytes"].cpu() for name in copy.shards if name in fit}:
                copy.finish(
                    copy.start(tuple(Change.EDITED * (name in own) for name in copy.shards), self._codec_of, own)
                )
        self._changes.followed |= {name: entry["followed"] for name, entry in fit.items()}
        self._changes.stepped |= {name: entry["stepped"] for name, entry in fit.items()}
