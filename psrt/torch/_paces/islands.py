"""Ranks that step together, under DDP or FSDP2, and so are one worker to a pace."""

import gc
import weakref
from collections.abc import Sequence

import torch
import torch.distributed as dist

from psrt.errors import SetupError
from psrt.torch._c10d.collectives import Group
from psrt.torch._c10d.replicas import SameMachine, job_ranks
from psrt.torch._paces.outer_weights import own_part
from psrt.torch._patches import ddp_forward
from psrt.torch._replica.table import Table

_trained: "weakref.WeakSet[torch.nn.parallel.DistributedDataParallel]" = weakref.WeakSet()


def _note(wrapper: torch.nn.parallel.DistributedDataParallel) -> None:
    _trained.add(wrapper)


def watch_ddp() -> None:
    """torch's DDP leaves no mark on a parameter, and an optimizer is never shown the model."""
    ddp_forward.when_training(_note)


def _ranks_of_ddp(parameters: Sequence[torch.Tensor]) -> set[tuple[int, ...]]:
    own = set(parameters)
    holders = (wrapper for wrapper in _trained if not own.isdisjoint(wrapper.parameters()))
    return {tuple(sorted(job_ranks(dist.get_process_group_ranks(wrapper.process_group)))) for wrapper in holders}


class Island:
    def __init__(self, table: Table, parameters: Sequence[torch.Tensor]) -> None:
        engine, self._prefix = table.engine, table.holders_prefix
        self._group: Group | None = table.sharding.siblings if table.sharding else None
        self.has_copies = False  # its ranks hold the same weights
        if self._group or table.is_model or engine.size == 1 or not _ranks_of_ddp(parameters):
            return
        gc.collect()  # or a dropped wrapper would count on some ranks only
        if len(groups := _ranks_of_ddp(parameters)) > 1:
            raise SetupError("this optimizer's parameters are under DDP on different ranks: give each part its own")
        if groups and len(ranks := groups.pop()) > 1:
            self._group, self.has_copies = SameMachine(engine), True
            if ranks != self._group.ranks:
                if engine.config.min_workers:
                    raise SetupError("with PSRT_MIN_WORKERS a worker is one machine: give DDP elastic.machine_mesh()")
                self._group = Group(engine, ranks)
                if len(ranks) == engine.size:
                    table.log("DDP averages over all machines at every step, so the pace saves nothing: give it to DDP")

    @property
    def size(self) -> int:
        return len(self._group.members) if self._group else 1

    def first_rank(self, own: int) -> int:
        return min(self._group.members) if self._group else own

    def highest(self, what: str, numbers: Sequence[int]) -> Sequence[int]:
        if self._group is None or self.size == 1:
            return numbers
        return self._group.vote(f"{self._prefix}/({what}){self._group.series}", numbers).wait()

    def copy_from_first(self, named: Sequence[tuple[str, torch.Tensor]]) -> None:
        assert self._group is not None
        group, first = self._group, min(self._group.members)
        group.start([group.broadcast(f"{n} (copy){group.series}", own_part(p), first) for n, p in named], None).wait()
