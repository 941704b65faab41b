"""ZeroRedundancyOptimizer's broadcasts, as compressed differences that every rank applies alike, the owner too.

What the codec leaves out stays in the owner's optimizer state, and joins the next difference.
"""

import collections
import itertools
import math
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from psrt.compression.spec import parse_spec
from psrt.torch import _compat
from psrt.torch._c10d.replicas import job_ranks
from psrt.torch._patches import zero_steps
from psrt.torch._replica.choice import LOSSY
from psrt.torch._replica.digests import ballot, digest_of_all, digests, disputed
from psrt.torch._replica.table import Table
from psrt.torch._runtime import residents
from psrt.torch._sharding.relays import Part, Relays, codec_of_differences, part_of
from psrt.torch._synchronizer.synchronizer import owner_of
from psrt.worker.operation import Bucket

UNSENT = "psrt_unsent_1"  # the number is the format's version
_BATCH_BYTES, _BATCHES_UNDER_WAY = 16 << 20, 8


class _Start(NamedTuple):
    """Of a step."""

    table: Table
    digest: int  # of all weights
    own: dict[torch.Tensor, torch.Tensor]  # on the host


class _Batch(NamedTuple):
    rank: int
    parameters: list[torch.Tensor]
    parts: tuple[Part, ...]


_starts: "weakref.WeakKeyDictionary[Any, _Start]" = weakref.WeakKeyDictionary()
_announced: "weakref.WeakSet[Any]" = weakref.WeakSet()


def _table_for(optimizer: Any) -> Table | None:
    """If these very ranks have just compressed the gradients of all its parameters."""
    owners = {owner_of(parameter) for parameter in _compat.zero_partition(optimizer) if parameter.requires_grad}
    if len(owners) != 1 or (owner := owners.pop()) is None or not owner.lockstep.was_lossy or owner.source.is_joined():
        return None
    table, ranks = owner.table, job_ranks(_compat.ranks_of(optimizer.process_group))
    fits = table.crosses_servers and list(table.group.members) == ranks and not table.engine.config.min_workers
    is_plain = all(
        p in table.names and not p.is_complex() and not residents.is_capturing(p.device)
        for p in _compat.zero_partition(optimizer)
    )
    return table if fits and is_plain else None


@_compat.untraced
def _before_step(optimizer: Any) -> None:
    _starts.pop(optimizer, None)
    if table := _table_for(optimizer):
        partition = _compat.zero_partition(optimizer)
        own = {
            p: p.detach().to("cpu", copy=True)
            for p, rank in partition.items()
            if rank == optimizer.rank and p.requires_grad
        }
        _starts[optimizer] = _Start(table, digest_of_all(digests(list(partition))), own)


def _part(table: Table, parameter: torch.Tensor) -> Part:
    codec = parse_spec(codec_of_differences(table.codec_of(parameter)))
    return part_of(table, parameter, torch.float32, parameter.shape, codec)


def _batches(table: Table, changed: dict[torch.Tensor, int]) -> Iterator[_Batch]:
    """The owners take turns, so that all links are busy."""
    by_rank: dict[int, list[list[torch.Tensor]]] = {}
    for parameter, rank in changed.items():
        batches = by_rank.setdefault(rank, [[]])
        if sum(map(torch.Tensor.numel, batches[-1])) > _BATCH_BYTES // 4:
            batches.append([])
        batches[-1].append(parameter)
    for turn in itertools.zip_longest(*by_rank.values()):
        for rank, parameters in zip(by_rank, turn, strict=True):
            if parameters:
                yield _Batch(table.group.members[rank], parameters, tuple(_part(table, p) for p in parameters))


@_compat.untraced
@torch.no_grad()
def _broadcast(optimizer: Any) -> bool:
    state, partition = optimizer.optim.state, _compat.zero_partition(optimizer)
    if start := _starts.pop(optimizer, None):
        table, own = start.table, {p: (p.cpu() - old).float() for p, old in start.own.items()}
        norms = dict(zip(own, _compat.norms(list(own.values())).tolist(), strict=True)) if own else {}
        votes = [
            *ballot([start.digest]),
            not math.isfinite(sum(norms.values())),
            *(norms.get(p, 0) > 0 for p in partition),
        ]
        tally = table.group.vote(f"{table.prefix}/(changed weights)", votes).wait()
        if not (disputed(tally[:2])[0] or tally[2]):
            changed = dict(itertools.compress(partition.items(), tally[3:]))
            _send_differences(start, changed, own, state)
            if optimizer not in _announced:
                _announced.add(optimizer)
                table.announce(f"ZeroRedundancyOptimizer broadcasts the weights' changes, compressed. {LOSSY}")
            return True
    for parameter, entries in state.items():  # torch's broadcast also mends replicas that the script has split
        if UNSENT in entries:
            parameter += entries.pop(UNSENT).to(parameter.device)
    return False


def _send_differences(
    start: _Start, changed: dict[torch.Tensor, int], own: dict[torch.Tensor, torch.Tensor], state: Any
) -> None:
    table, under_way = start.table, collections.deque[tuple[_Batch, torch.Tensor, Bucket]]()

    def apply(batch: _Batch, values: torch.Tensor, request: Bucket) -> None:
        table.engine.wait([request])
        decoded = values.to(batch.parameters[0].device).split([part.length for part in batch.parts])
        for parameter, difference in zip(batch.parameters, decoded, strict=True):
            if parameter in own:
                parameter.copy_(start.own[parameter])
            parameter += difference.view(parameter.shape).to(parameter.device)
            if parameter in own:
                state[parameter][UNSENT] = (own[parameter] - (parameter.cpu() - start.own[parameter])).to(
                    parameter.dtype
                )

    for index, batch in enumerate(_batches(table, changed)):
        if gives := batch.rank == table.engine.rank:
            for parameter in batch.parameters:
                if UNSENT in state[parameter]:
                    own[parameter] += state[parameter][UNSENT].cpu()
            values = torch.cat([own[parameter].flatten() for parameter in batch.parameters])
        else:
            values = torch.empty(sum(part.length for part in batch.parts), dtype=torch.float32, device="cpu")
        relays = Relays(table, batch.parts, [(f"of {batch.rank}", table.group.members)])
        request = relays.start(values, -index << 16, gives, wants=True)
        under_way.append((batch, values, request))
        if len(under_way) > _BATCHES_UNDER_WAY:
            apply(*under_way.popleft())
    while under_way:
        apply(*under_way.popleft())


def watch() -> None:
    zero_steps.around_steps(_before_step, _broadcast)
