"""FSDP2 over all ranks through psrt, by way of FSDP's own objects for its gathers and its scatters."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from psrt.torch import _compat
from psrt.torch._c10d.replicas import shard_without_replicas
from psrt.torch._compat import FsdpGroup, FsdpReduction
from psrt.torch._lockstep.exchange import Source
from psrt.torch._patches import compiled_backward, fsdp_collectives
from psrt.torch._replica.choice import Choice
from psrt.torch._replica.table import Table
from psrt.torch._sharding.full_sharding import FullSharding
from psrt.torch._synchronizer.control import steer, synchronizer_for
from psrt.torch._synchronizer.summary import log_summary
from psrt.torch._synchronizer.synchronizer import Synchronizer

_TORCHS_OWN = "Default", "ProcessGroupAlloc"  # how the names of its plain collectives start


def over_all_ranks(groups: Sequence[FsdpGroup]) -> list[FsdpGroup]:
    """None unless the model has no replicas."""
    if any(len(_compat.ranks_of(group.replicas)) > 1 for group in groups) or dist.get_world_size() == 1:
        return []
    everyone = list(range(dist.get_world_size()))
    return [group for group in groups if group.parameters and _compat.ranks_of(group.shard_group) == everyone]


def objection_to(group: FsdpGroup) -> str:
    if group.gather is None:
        return "a model that is sharded over all ranks needs torch 2.8 or later"
    if not all(
        isinstance(each, _StandIn) or type(each).__name__.startswith(_TORCHS_OWN)
        for each in (group.gather, group.scatter)
    ):
        return "it has collectives of its own"
    for values in map(_compat.local_part, group.parameters):
        if _compat.wraps_other_tensors(values) or values.is_complex() or hasattr(values, "fsdp_pre_all_gather"):
            return f"psrt cannot send a {type(values).__name__} of {values.dtype}"
    return ""


class _StandIn:
    def __init__(self, group: FsdpGroup, torchs: Any, sharding: FullSharding) -> None:
        self.group, self.sharding = group, sharding
        self.torchs: Any = torchs.torchs if isinstance(torchs, _StandIn) else torchs
        self.allocate = self.torchs.allocate


class _Gather(_StandIn):
    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any, async_op: bool = False
    ) -> Any:
        return None if self.fills(output_tensor, group) else self.torchs(output_tensor, input_tensor, group, async_op)

    def fills(self, out: torch.Tensor, ranks: Any) -> bool:
        """With a number for `reshard_after_forward`, backward gathers among fewer ranks what forward had."""
        return ranks is self.group.shard_group and self.sharding.gather(self.group, out)


class _Scatter(_StandIn):
    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any, op: Any, async_op: bool = False
    ) -> Any:
        factor = (
            1 / group.size() if op == dist.ReduceOp.AVG else 1 if op == dist.ReduceOp.SUM else _compat.premul_factor(op)
        )
        told = fsdp_collectives.reducing
        reduction = FsdpReduction(self.group.name, told.shards, told.divisor, not self.group.reads_gradients_at_once)
        if self.sharding.reduce(reduction, input_tensor, output_tensor, factor):
            return None
        return self.torchs(output_tensor, input_tensor, group, op, async_op)


class _FirstGather:
    def __init__(self, group: FsdpGroup, then: Callable[[], None]) -> None:
        self._group, self._then, self.torchs, self.allocate = group, then, group.gather, group.gather.allocate

    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any, async_op: bool = False
    ) -> None:
        self.torchs(output_tensor, input_tensor, group)
        self._then()
        if isinstance(gather := self._group.gather, _Gather):  # a checkpoint may have brought another copy
            gather.fills(output_tensor, group)


def after_first_gather(groups: Sequence[FsdpGroup], callback: Callable[[], None]) -> None:
    """torch carries that one, which shows that all ranks have come this far, with psrt or without."""

    def once() -> None:
        for group in groups:
            group.gather = group.gather.torchs
        callback()

    for group in groups:
        group.gather = _FirstGather(group, once)


def _before_pass(group: FsdpGroup) -> None:
    if isinstance(gather := group.gather, _Gather):
        gather.sharding.is_look_due = True


def take_over(model: torch.nn.Module, groups: Sequence[FsdpGroup], choice: Choice) -> Synchronizer:
    fsdp_collectives.describe_scatters()
    fsdp_collectives.before_passes(_before_pass)
    compiled_backward.run_callbacks()
    named = _compat.fsdp_names(model, groups)
    shard = shard_without_replicas(named)
    table = Table(shard.replicas, "model", named.items(), shard)
    owner = synchronizer_for(table, Source(weakref.ref(model)), choice, None)
    owner.claim(table.names)
    sharding = FullSharding(owner, groups)
    for group in groups:
        group.gather, group.scatter = _Gather(group, group.gather, sharding), _Scatter(group, group.scatter, sharding)
    log_summary(steer(owner))
    return owner
