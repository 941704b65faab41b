"""The script's own all-reduce, to which a model's gradients are left where that is the better way."""

import weakref

import torch
import torch.distributed as dist

from psrt.config import Config
from psrt.torch import _compat
from psrt.torch._c10d.process_group import ProcessGroup


class Stock:
    def __init__(self, group: dist.ProcessGroup, place: torch.device) -> None:
        """`place` is where the group reduces, which is not where offloaded gradients end up."""
        self._group, self.place = weakref.ref(group), place
        self.is_chosen = False
        self.is_final = False  # a CUDA graph replays it, and no Python runs then

    @property
    def group(self) -> dist.ProcessGroup:
        group = self._group()
        assert group is not None  # the model holds it
        return group

    def __str__(self) -> str:
        return f"the script's own all-reduce ({dist.get_backend(self.group)})"


def stock_for(group: dist.ProcessGroup, place: torch.device, config: Config) -> Stock | None:
    """None if psrt is the backend itself, or if the members change, which no group of torch's survives."""
    is_torchs = _compat.ranks_of(group) and not isinstance(group, ProcessGroup)
    return Stock(group, place) if is_torchs and not config.min_workers else None
