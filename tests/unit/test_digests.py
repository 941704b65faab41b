"""Digests tell tensors apart, on the host and on a device alike."""

import itertools

import pytest
import torch

from psrt import _native
from psrt.torch._replica import digests


@pytest.mark.parametrize("length", [1, 3, 4, 63, 1001, 70_002])
@pytest.mark.parametrize("offset", [0, 1, 4])
def test_torch_computes_the_native_digest(length, offset, monkeypatch, simd_level):
    monkeypatch.setattr(digests, "_CHUNK_WORDS", 1000)
    digests._weights.cache_clear()
    memory = torch.randint(256, (offset + length,), generator=torch.manual_seed(length), dtype=torch.uint8)[offset:]
    assert int(digests.digest_with_torch(memory)) == _native.digest(memory.data_ptr(), length)
    digests._weights.cache_clear()


def test_every_flipped_bit_and_every_swap_shows():
    words = torch.randn(40, generator=torch.manual_seed(0)).view(torch.int32)
    variants = [words, None, torch.zeros(40)]
    for index, bit in itertools.product(range(40), range(32)):
        variants.append(words.clone())
        variants[-1][index] ^= torch.tensor(1 << bit).to(torch.int32)
    for pair in itertools.combinations(range(40), 2):
        variants.append(words.clone())
        variants[-1][list(pair)] = words[list(pair[::-1])]
    assert len(set(digests.digests(variants))) == len(variants)


def test_memory_order_does_not_show():
    values = torch.randn(5, 7, dtype=torch.complex64)
    assert len(set(digests.digests([values, values.t().contiguous().t(), values.conj().resolve_conj().conj()]))) == 1


def test_a_ballot_shows_any_difference_and_ignores_abstentions():
    def disputed(*votes):
        return digests.disputed([max(column) for column in zip(*votes, strict=True)])

    first, second = digests.ballot([0, 5, 7]), digests.ballot([0, 6, 7])
    assert disputed(first, second, [0] * 6) == [False, True, False]
    assert disputed(first, first, [0] * 6) == disputed([0] * 6) == [False] * 3
