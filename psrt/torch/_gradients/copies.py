"""Making replicas equal, without sending what is equal already."""

from collections.abc import Mapping

import torch

from psrt.torch._c10d.collectives import Group
from psrt.torch._gradients.digests import ballot, digests, disputed


def make_equal(group: Group, name: str, tensors: Mapping[str, torch.Tensor]) -> None:
    """Every member ends with the values of the first one that is alive."""
    differs = disputed(group.vote(f"{name} (digests)", ballot(digests(list(tensors.values())))).wait())
    root = min((rank for rank in group.engine.pacing.ranks if rank in group.members), default=group.engine.rank)
    unequal = (item for item, is_unequal in zip(tensors.items(), differs, strict=True) if is_unequal)
    group.start([group.broadcast(f"{name} {key}", tensor, root) for key, tensor in unequal], None).wait()
