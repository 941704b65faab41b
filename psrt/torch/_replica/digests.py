"""Digests of tensors, and ballots that show whether all ranks have the same ones."""

import functools
from collections.abc import Sequence

import torch

from psrt import _native
from psrt.torch import _compat

_BITS = (1 << 62) - 1
_WORD = (1 << 32) - 1
_CHUNK_WORDS = 1 << 22


@functools.cache
def _weights(device: torch.device) -> torch.Tensor:
    return (torch.arange(1, 2 * _CHUNK_WORDS, 2, device=device) * _native.DIGEST_WEIGHT_STEP).bitwise_and_(_WORD)


def digest_with_torch(memory: torch.Tensor) -> torch.Tensor:
    """What `_native.digest` makes of these bytes, without leaving their device or waiting for it."""
    if len(memory) % 4 or memory.storage_offset() % 4:
        memory = torch.cat([memory, memory.new_zeros(-len(memory) % 4)])
    sums = []
    for index, words in enumerate(memory.view(torch.uint32).split(_CHUNK_WORDS)):
        weights = _weights(memory.device)[: len(words)]
        if index:
            weights = (weights + (2 * index * _CHUNK_WORDS * _native.DIGEST_WEIGHT_STEP & _WORD)).bitwise_and_(_WORD)
        sums.append(words.to(torch.int64).mul_(weights).sum())
    return functools.reduce(torch.add, sums)


def is_digestible(tensor: torch.Tensor) -> bool:
    """Whether equal digests speak for equal values."""
    local = _compat.local_part(tensor)
    return not (
        torch.nn.parameter.is_lazy(local) or local.is_meta or local.is_quantized or _compat.wraps_other_tensors(local)
    )


def _digest(tensor: torch.Tensor) -> int | torch.Tensor:
    tensor = _compat.local_part(tensor)
    if (
        torch.nn.parameter.is_lazy(tensor)
        or tensor.is_meta
        or _compat.wraps_other_tensors(tensor)
        or not tensor.numel()
    ):
        return 0
    tensor = tensor.detach()
    if tensor.layout != torch.strided:
        rows = tensor.to_sparse().coalesce()
        return int(_digest(rows.indices())) ^ int(_digest(rows.values()))
    tensor = tensor.resolve_conj().resolve_neg().contiguous()
    if tensor.is_cpu:
        return _native.digest(tensor.data_ptr(), tensor.nbytes)
    return digest_with_torch(tensor.as_strided([tensor.numel()], [1]).view(torch.uint8))


def digests(tensors: Sequence[torch.Tensor | None]) -> list[int]:
    """Of 62 bits each. None has 0, and zeros have 1."""
    found = [1 if tensor is None else _digest(tensor) for tensor in tensors]
    on_devices = [value for value in found if isinstance(value, torch.Tensor)]
    read = iter(torch.stack([value.to(on_devices[0].device) for value in on_devices]).tolist() if on_devices else ())
    return [((next(read) if isinstance(value, torch.Tensor) else value) ^ 1) & _BITS for value in found]


def digest_of_all(values: Sequence[int]) -> int:
    return hash(tuple(values)) & _BITS


def ballot(values: Sequence[int]) -> list[int]:
    """Its maximum over ranks holds each value's highest and lowest. A rank that sends zeros has abstained."""
    return [*values, *(_BITS - value for value in values)]


def disputed(tally: Sequence[int]) -> list[bool]:
    half = len(tally) // 2
    return [high + complement > _BITS for high, complement in zip(tally[:half], tally[half:], strict=True)]
