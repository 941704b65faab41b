"""Making replicas equal, without sending what is equal already."""

import zlib
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist

from psrt.torch import _compat
from psrt.torch._c10d.collectives import Group
from psrt.torch._replica.digests import ballot, digest_of_all, digests, disputed, is_digestible
from psrt.torch._runtime.buffers import bytes_of, on_host


def fingerprints(tensors: Sequence[torch.Tensor]) -> list[int]:
    """A digest is linear in a value's place, so masks and permutations can share one. These add a CRC."""
    parts = map(_compat.local_part, tensors)
    sums = (zlib.crc32(bytes_of(on_host(p.detach().to_dense()))) if is_digestible(p) else 0 for p in parts)
    return [digest_of_all(pair) for pair in zip(digests(tensors), sums, strict=True)]


def same_everywhere(group: Group, name: str, tensors: Mapping[str, torch.Tensor]) -> set[str]:
    differs = disputed(group.vote(f"{name} (digests)", ballot(fingerprints(list(tensors.values())))).wait())
    return {
        key for key, is_unequal in zip(tensors, differs, strict=True) if not is_unequal and is_digestible(tensors[key])
    }


def first_alive(group: Group) -> int:
    return min((rank for rank in group.engine.pacing.ranks if rank in group.members), default=group.engine.rank)


def make_equal(group: Group, name: str, tensors: Mapping[str, torch.Tensor]) -> None:
    """Every member ends with the values of the first one that is alive."""
    equal = same_everywhere(group, name, tensors)
    root = first_alive(group)
    unequal = (item for item in tensors.items() if item[0] not in equal)
    group.start([group.broadcast(f"{name} {key}", tensor, root) for key, tensor in unequal], None).wait()


def is_same_everywhere(module: torch.nn.Module, group: dist.ProcessGroup) -> bool:
    """Whether the ranks have the same parameters and buffers: in name, shape, strides, dtype and value."""
    named = [*module.named_parameters(), *module.named_buffers()]
    known = [(name, t) for name, t in named if is_digestible(t) and t.layout == torch.strided]
    outline = repr([(name, tuple(t.shape), t.stride(), t.dtype, t.requires_grad) for name, t in known])
    digest = digest_of_all([zlib.crc32(outline.encode()), *fingerprints([tensor for _, tensor in known])])
    tally = torch.tensor([len(named) - len(known), *ballot([digest])], dtype=torch.int64, device="cpu")
    dist.all_reduce(tally, dist.ReduceOp.MAX, group)
    unknown, *votes = tally.tolist()
    return not (unknown or any(disputed(votes)))
