"""Which ranks hold the same shards as this one, and which hold the rest of its model."""

import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist

from psrt.errors import SetupError
from psrt.protocol.messages import ShrinkingRanks
from psrt.torch import _compat
from psrt.torch._c10d.collectives import Group
from psrt.torch._c10d.gathers import allgather_object
from psrt.torch._c10d.process_group import BACKEND
from psrt.torch._runtime import sessions
from psrt.worker.engine import Engine

Named = Mapping[str, torch.Tensor]


class Shard(NamedTuple):
    label: str  # the same in every run that gives a rank these very elements
    replicas: Group  # the ranks that hold it
    siblings: Group  # those that hold one copy of the model between them
    holders: Group  # those of all copies


class ShardLabel(NamedTuple):
    """Checkpoints store it as a key."""

    place: str
    checksum: int

    def __str__(self) -> str:
        return f"shard {self.place} ({self.checksum:08x})"

    @classmethod
    def of_key(cls, key: object) -> "ShardLabel | None":
        found = re.search(r"shard ([\d/ ]+) \(([0-9a-f]{8})\)", str(key))
        return cls(found[1], int(found[2], 16)) if found else None


class _Holding(NamedTuple):
    names: int  # checksums: of the parameters' names and whole shapes,
    cuts: int  # of how they are cut,
    parts: int  # and of which parts these are
    place: str  # as in "1/4"
    among: tuple[int, ...]  # the replicas, if the mesh names them

    @property
    def label(self) -> str:
        return str(ShardLabel(self.place, zlib.crc32(repr(self[:3]).encode())))


def _cuts_of(parameter: Any) -> list[tuple[str, int, int]]:
    """For each dimension of its mesh along which ranks differ: how, their number, and this rank's index."""
    if not _compat.is_dtensor(parameter):
        return []
    mesh = parameter.device_mesh
    dimensions = zip(parameter.placements, mesh.shape, mesh.get_coordinate(), strict=True)
    return [(repr(placement), size, index) for placement, size, index in dimensions if not placement.is_replicate()]


def place_of(parameter: Any) -> str:
    return " ".join(f"{index}/{size}" for _, size, index in _cuts_of(parameter)) or "0/1"


def _holding_of(named: Named, among: Iterable[int] = ()) -> _Holding:
    names = sorted(named)
    cuts = [_cuts_of(named[name]) for name in names]
    facts = [(name, tuple(named[name].shape)) for name in names], [[cut[:2] for cut in own] for own in cuts], cuts
    place = place_of(max(map(named.__getitem__, names), key=lambda parameter: len(_cuts_of(parameter)), default=None))
    first, second, third = (zlib.crc32(ascii(fact).encode()) for fact in facts)
    return _Holding(first, second, third, place, tuple(sorted(among)))


def job_ranks(torch_ranks: Iterable[int]) -> list[int]:
    """torch's default group is the job's, or this machine's alone."""
    first = sessions.current().engine.rank - dist.get_rank()
    return [first + rank for rank in torch_ranks]


def _siblings_in(named: Named) -> tuple[int, ...]:
    ranks = {sessions.current().engine.rank}
    for mesh, placements in {(p.device_mesh, p.placements) for p in cast(Any, named.values()) if _compat.is_dtensor(p)}:
        dimensions = zip(placements, mesh.get_coordinate(), strict=True)
        own_copy = tuple(index if placement.is_replicate() else slice(None) for placement, index in dimensions)
        ranks.update(job_ranks(mesh.mesh[own_copy].flatten().tolist()))
    return tuple(sorted(ranks))


class _SameLocalRank(Group):
    """The ranks with this one's local rank, whichever machines the job has now."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine, None)

    @property
    def members(self) -> Sequence[int]:
        return self.ranks or range(self.engine.size)

    @property
    def ranks(self) -> tuple[int, ...]:
        if self.engine.waitlisted:
            return ()
        return ShrinkingRanks(first + self.engine.config.local_rank for first in self.engine.topology.first_rank[:-1])

    @property
    def series(self) -> str:
        return f" of local rank {self.engine.config.local_rank}"


class SameMachine(Group):
    """This machine's ranks, whatever their numbers are now."""

    def __init__(self, engine: Engine, timeout: float | None = None) -> None:
        super().__init__(engine, None, timeout)

    @property
    def members(self) -> Sequence[int]:
        return self.ranks

    @property
    def ranks(self) -> tuple[int, ...]:
        first = self.engine.rank - self.engine.config.local_rank
        return tuple(range(first, first + self.engine.config.local_size))

    @property
    def series(self) -> str:
        return f" of machine {self.engine.config.machine}"


def _among_changing_machines(engine: Engine, holding: _Holding) -> Shard:
    """It asks nobody, since a newcomer wraps its model alone."""
    local_size = engine.config.local_size
    if not dist.is_initialized() or dist.get_backend() == BACKEND or dist.get_world_size() != local_size:
        raise SetupError(
            "with PSRT_MIN_WORKERS machines come and go, and a mesh is tied to the ranks that built it: "
            "shard on psrt.torch.elastic.machine_mesh(), which has only this machine's"
        )
    if len(holding.among) > 1:
        raise SetupError("with PSRT_MIN_WORKERS a machine is one replica, so its mesh takes no replicate dimension")
    if not engine.waitlisted and len(sizes := {len(ranks) for ranks in engine.topology.machines_of(()).values()}) > 1:
        raise SetupError(f"the replicas are sharded differently: the machines have {sorted(sizes)} ranks")
    return Shard(holding.label, _SameLocalRank(engine), SameMachine(engine), Group.everyone(engine))


def _check_cut_alike(holdings: list[_Holding]) -> None:
    first_with: dict[int, int] = {}
    for rank, other in enumerate(holdings):
        if (first := holdings[first_with.setdefault(other.names, rank)]).cuts != other.cuts:
            raise SetupError(
                f"the replicas are sharded differently: rank {first_with[other.names]} holds shard {first.place} "
                f"and rank {rank} holds shard {other.place} of the same parameters, cut another way. "
                "Give every machine the same number of ranks, and the same mesh and placements"
            )


def _check_replicated(holdings: list[_Holding], machine_of: Sequence[int]) -> None:
    machines: dict[_Holding, set[int]] = {}
    for rank, holding in enumerate(holdings):
        machines.setdefault(holding, set()).add(machine_of[rank])
        if any(holdings[other] != holding for other in holding.among):
            raise SetupError(f"the ranks {list(holding.among)} are replicas in the mesh, but hold different parameters")
    if len(set(machine_of)) > 1 and any(len(holders) == 1 for holders in machines.values()):
        raise SetupError(
            "no other machine holds the same shards, so there is nothing to average or compress between machines: "
            "every machine needs the same model, sharded inside it, as on a mesh of shape (machines, ranks on each) "
            'named ("replicate", "shard"). For a model that is sharded over all ranks, call register_hook'
        )


def find_shard(named: Named, among: Iterable[int] = (), needs_replicas: bool = True) -> Shard:
    """Every rank of the job calls it, and all raise if any must."""
    engine, holding = sessions.current().engine, _holding_of(named, among)
    if engine.config.min_workers:
        return _among_changing_machines(engine, holding)
    holdings, siblings = map(list, zip(*allgather_object((holding, _siblings_in(named))), strict=True))
    _check_cut_alike(holdings)
    if needs_replicas:
        _check_replicated(holdings, engine.topology.machine_of)
    replicas = tuple(rank for rank, other in enumerate(holdings) if other == holding)
    holders = tuple(sorted({sibling for rank in replicas for sibling in siblings[rank]}))
    return Shard(holding.label, Group(engine, replicas), Group(engine, siblings[engine.rank]), Group(engine, holders))


def replica_sets(named: Named, among: Sequence[int]) -> list[list[int]]:
    """For each shard of this rank's model, the ranks that hold it. `among` is this rank's own set."""
    sets, siblings = set[tuple[int, ...]](), set(_siblings_in(named))
    for mesh in {parameter.device_mesh for parameter in cast(Any, named.values())}:
        for dimension, length in enumerate(mesh.shape):
            if list(among) in (rows := mesh.mesh.movedim(dimension, -1).reshape(-1, length).tolist()):
                sets.update(tuple(row) for row in rows if not siblings.isdisjoint(row))
    return list(map(list, sets))


def shard_in_mesh(named: Named, among: Sequence[int]) -> Shard:
    """Without asking any other rank."""
    engine, holders = sessions.current().engine, {rank for ranks in replica_sets(named, among) for rank in ranks}
    ranks = sorted(among), _siblings_in(named), sorted(holders)
    return Shard(_holding_of(named).label, *(Group(engine, tuple(members)) for members in ranks))


def shard_without_replicas(named: Named) -> Shard:
    """Of a model that is sharded over all ranks."""
    engine = sessions.current().engine
    return Shard(_holding_of(named).label, Group(engine, (engine.rank,)), *[Group.everyone(engine)] * 2)


def shard_among(replicas: Group, named: Named) -> Shard:
    """Only those ranks call it."""
    engine, holding, siblings = replicas.engine, _holding_of(named), _siblings_in(named)
    name = sessions.current().next_name(f"shards{replicas.series}")
    own = torch.tensor([[*holding[:3], sibling] for sibling in siblings], device="cpu")
    rows = replicas.gather_uneven(name, own)[0].tolist()
    if len({tuple(row[1:3]) for row in rows}) > 1:
        raise SetupError(
            f"the ranks {list(replicas.members)} of process_group hold different shards or parameters: "
            "pass the group of this rank's replicas, which is the mesh's data-parallel dimension"
        )
    holders = tuple(sorted({row[-1] for row in rows}))
    return Shard(holding.label, replicas, Group(engine, siblings), Group(engine, holders))


def spans_its_replicas(parameter: Any, replicas: Group) -> bool:
    """Whether its own mesh has a replicate dimension across them, as under HSDP."""
    if not _compat.is_dtensor(parameter) or replicas.engine.waitlisted or len(replicas.members) == 1:
        return False
    return set(replicas.members) <= set(job_ranks(parameter.device_mesh.mesh.flatten().tolist()))
