"""Which ranks of a group keep which part of a tensor's codec state."""

import math

from psrt import _native
from psrt.compression.arrays import encoded
from psrt.compression.spec import parse_spec
from psrt.protocol.messages import TensorSpec
from psrt.torch._c10d.collectives import Group


def machines_of(group: Group) -> list[tuple[int, ...]]:
    """The group's ranks on each of its machines."""
    topology = group.engine.topology
    on_each = topology.machines_of(group.ranks)
    return [tuple(topology.first_rank[machine] + local for local in ranks) for machine, ranks in on_each.items()]


def neighbours_of(group: Group, rank: int) -> tuple[int, ...]:
    return next(ranks for ranks in machines_of(group) if rank in ranks)


def own_elements(group: Group, tensor: TensorSpec, rank: int) -> slice:
    """Those for which the rank keeps a residual or momentum."""
    length, neighbours = math.prod(tensor.shape), neighbours_of(group, rank)
    if parse_spec(tensor.codec).per_rank:
        return slice(0, length)
    return slice(*_native.local_elements(encoded(tensor.name), length, neighbours.index(rank), len(neighbours)))
