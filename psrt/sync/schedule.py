"""Which fragment of the model travels in which round of local steps, and when."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple


class Schedule(NamedTuple):
    """The clock counts the job's steps. Each fragment leaves once in `steps`, and is back `delay` later."""

    steps: int
    fragments: int = 1
    delay: int = 0
    first_round: int = 0
    first_clock: int = 0

    def fragment(self, round: int) -> int:
        return (round - self.first_round) % self.fragments

    def leaves_at(self, round: int) -> int:
        return self.first_clock - (self.first_round - round - 1) * self.steps // self.fragments

    def lands_at(self, round: int) -> int:
        return self.leaves_at(round) + self.delay


def cut(sizes: Sequence[float], count: int) -> list[list[int]]:
    """The tensors of each fragment, as even as whole tensors allow. There are no more fragments than tensors."""
    fragments: list[list[int]] = [[] for _ in range(max(1, min(count, len(sizes))))]
    loads = [(0.0, index) for index in range(len(fragments))]
    for tensor in sorted(range(len(sizes)), key=lambda tensor: -sizes[tensor]):
        load, lightest = loads[0]
        fragments[lightest].append(tensor)
        heapq.heapreplace(loads, (load + max(1, sizes[tensor]), lightest))
    return [sorted(tensors) for tensors in fragments]
