"""Which ranks share a machine."""

import collections
import functools
import itertools
from collections.abc import Sequence


class Topology:
    def __init__(self, local_sizes: Sequence[int]) -> None:
        self.first_rank = [0, *itertools.accumulate(local_sizes)]
        self.size = self.first_rank[-1]
        self.machine_of = [machine for machine, size in enumerate(local_sizes) for _ in range(size)]
        self.machines_of = functools.lru_cache(maxsize=1024)(self._machines_of)

    def _machines_of(self, ranks: tuple[int, ...]) -> dict[int, tuple[int, ...]]:
        """The local ranks of a group's members on each of its machines. No ranks means everyone."""
        if ranks and (list(ranks) != sorted(set(ranks)) or ranks[0] < 0 or ranks[-1] >= self.size):
            raise ValueError(f"{list(ranks)} are not rising ranks of a job of {self.size}")
        members = collections.defaultdict(list)
        for rank in ranks or range(self.size):
            machine = self.machine_of[rank]
            members[machine].append(rank - self.first_rank[machine])
        return {machine: tuple(local_ranks) for machine, local_ranks in members.items()}
