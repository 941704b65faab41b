"""Deals out an epoch's samples among whichever ranks are present."""

from collections.abc import Iterator

import torch

from psrt.torch._c10d import lifecycle


class Sampler(torch.utils.data.Sampler[list[int]]):
    """A DataLoader's `batch_sampler`. It deals out what is left of the epoch among the present ranks.

    `batch_size` is each rank's. An epoch's last samples are dropped if they are fewer than the ranks.
    """

    def __init__(self, length: int, batch_size: int, shuffle: bool = True, seed: int = 0) -> None:
        if length < 0 or batch_size < 1:
            raise ValueError(f"a sampler needs a length from 0 and a batch size from 1, not {length} and {batch_size}")
        self.length, self.batch_size, self.shuffle, self.seed = length, batch_size, shuffle, seed
        self.epoch = self.position = 0

    def _starts(self) -> range:
        size = lifecycle.size()
        return range(self.position, self.length - size + 1, size * self.batch_size)

    def __len__(self) -> int:
        return len(self._starts())

    def __iter__(self) -> Iterator[list[int]]:
        generator = torch.Generator().manual_seed(hash((self.seed, self.epoch)))
        order = (
            torch.randperm(self.length, generator=generator, device="cpu")
            if self.shuffle
            else torch.arange(self.length)
        )
        starts, rank, size = self._starts(), lifecycle.rank(), lifecycle.size()
        return (order[start : start + starts.step][rank::size].tolist() for start in starts)

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "position": self.position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.epoch, self.position = state["epoch"], state["position"]
