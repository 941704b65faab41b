"""What has happened to each of this rank's shards since the machines' copies last followed it."""

import enum
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence

import torch

from psrt.torch import _compat
from psrt.torch._compat import FsdpShard
from psrt.torch._replica.digests import digests
from psrt.torch._runtime.optimizers import after_steps, before_steps


class Change(enum.IntEnum):
    """The highest over all ranks decides."""

    NONE = 0
    STEPPED = 1  # by optimizers alone, so the difference is small
    EDITED = 2


class Changes:
    """By digests, since an edit through `.data` leaves no other trace."""

    def __init__(self, shards: Mapping[str, FsdpShard]) -> None:
        self._shards = shards
        self._names: dict[int, str] = {}  # by a parameter's id
        self.followed: dict[str, int] = {}
        self.stepped: dict[str, int] = {}  # what optimizers have made of that, as long as nothing else had a part
        before_steps.add(self._before_step)
        after_steps.add(self._after_step)

    def _digests(self, names: Sequence[str]) -> dict[str, int]:
        return dict(zip(names, digests([self._shards[name].padded for name in names]), strict=True))

    def _of(self, optimizer: torch.optim.Optimizer) -> dict[str, int]:
        own = (p for group in optimizer.param_groups for p in group["params"] if p.requires_grad)
        names = map(self._names.get, map(id, own)) if self.stepped else ()
        return self._digests([name for name in names if name in self.stepped])

    def _before_step(self, optimizer: torch.optim.Optimizer) -> None:
        for name, digest in self._of(optimizer).items():
            if digest != self.stepped[name]:
                del self.stepped[name]

    def _after_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.stepped |= self._of(optimizer)

    def look(self, names: Sequence[str]) -> tuple[dict[str, int], list[Change]]:
        """Also returns the digests."""
        self._names |= {id(self._shards[name].parameter): name for name in names}
        now, changes = self._digests(names), {}
        for name, digest in now.items():
            is_followed, is_stepped = digest == self.followed.get(name), digest == self.stepped.get(name)
            changes[name] = Change.NONE if is_followed else Change.STEPPED if is_stepped else Change.EDITED
        stepped = [name for name in names if changes[name] is Change.STEPPED]
        changes |= dict.fromkeys(self.not_finite(stepped), Change.EDITED)
        self.stepped |= {name: now[name] for name in names if changes[name] is Change.NONE}
        return now, list(changes.values())

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            self.followed.pop(name, None)
            self.stepped.pop(name, None)

    def not_finite(self, names: Sequence[str]) -> list[str]:
        """A codec would spread such a value over its block."""
        norms = _compat.norms([self._shards[name].padded for name in names]).tolist() if names else []
        return list(itertools.compress(names, (not math.isfinite(norm) for norm in norms)))
