"""FSDP2's replicate dimension through psrt."""

import functools
import weakref
from typing import Any

import torch
import torch.distributed as dist

from psrt.errors import SetupError
from psrt.torch import _compat
from psrt.torch._adapters import fsdp_collectives
from psrt.torch._adapters.model_steps import ModelSteps, pace_of_model, refuse_async
from psrt.torch._autograd import passes
from psrt.torch._autograd.averager import Averager
from psrt.torch._autograd.hooks import stop_averaging, watch_parameters
from psrt.torch._autograd.shard_hooks import on_reduced_shard, watch_fsdp
from psrt.torch._c10d.process_group import ProcessGroup
from psrt.torch._c10d.replicas import Shard, find_shard, job_ranks
from psrt.torch._compat import FsdpGroup
from psrt.torch._lockstep.exchange import Source
from psrt.torch._lockstep.stock import stock_for
from psrt.torch._patches import fsdp_forward, fsdp_reduction
from psrt.torch._replica.choice import Choice, choose_for_gradients
from psrt.torch._replica.table import Table
from psrt.torch._runtime import sessions
from psrt.torch._synchronizer.control import steer, synchronizer_for
from psrt.torch._synchronizer.summary import log_summary
from psrt.torch._synchronizer.synchronizer import Route, Synchronizer, belongs_to_model, disown, owner_of


class _LeftToPsrt(ProcessGroup):
    """Takes the place of the replicas' group, and sends nothing. FSDP still divides by its size."""

    def __init__(self, replicas: dist.ProcessGroup, owner: Synchronizer) -> None:
        super().__init__(f"in place of {replicas.group_name}", job_ranks(dist.get_process_group_ranks(replicas)))
        self.original, self._owner = replicas, weakref.ref(owner)

    def allreduce(self, tensors: Any, opts: Any = None, op: Any = None) -> Any:  # type: ignore[override]
        if (owner := self._owner()) and owner.route() is Route.STOCK:
            return self.original.allreduce(tensors, opts)
        if opts.reduceOp != dist.ReduceOp.AVG:  # psrt takes a mean later, or a pace none
            tensors[0].mul_(self.size())
        return self._start([], tensors)


def is_sharded(model: object) -> bool:
    return isinstance(model, torch.nn.Module) and any(map(_compat.is_fully_sharded, model.modules()))


def _replicas_in_mesh(groups: list[FsdpGroup]) -> tuple[int, ...]:
    """Empty if the mesh has no replicate dimension."""
    found = {tuple(job_ranks(_compat.ranks_of(group.replicas))) for group in groups}
    if len(found) > 1:
        raise SetupError(
            f"parts of this model are replicated over different ranks, {sorted(map(list, found))}: "
            "give all of them the same replicate dimension"
        )
    return next(iter(found), ())


def refuse_sparse(model: torch.nn.Module, parameters: set[torch.Tensor]) -> None:
    for name, module in model.named_modules():
        is_sparse = isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag) and module.sparse
        if is_sparse and any(p in parameters and p.requires_grad for p in module.parameters()):
            raise SetupError(f"FSDP cannot reduce sparse gradients: give {name!r} sparse=False")


def objection_to_hooks(group: FsdpGroup) -> str:
    """psrt's mean arrives only when backward ends."""
    if group.has_all_reduce_hook:
        return "it has its own all-reduce hook, which would no longer see the mean. Remove that to use psrt"
    return ""


def _hand_back_if_hooked(group: FsdpGroup) -> None:
    if isinstance(group.replicas, _LeftToPsrt) and (objection := objection_to_hooks(group)):
        group.replicas = group.replicas.original
        if owner := owner_of(group.parameters[0]):
            owner.table.log(f"{group.name!r} is left to torch: {objection}")
        for parameter in group.parameters:
            stop_averaging(parameter)
            disown(parameter)


def take_over(
    model: torch.nn.Module,
    groups: list[FsdpGroup],
    named: dict[str, torch.Tensor],
    shard: Shard,
    choice: Choice,
    pace: Any,
) -> Synchronizer:
    # A rank that has finished its local steps could not take part in the script's own all-reduce.
    has_stock = groups and not pace and all(group.replicas is not None for group in groups)
    stock = stock_for(groups[0].replicas, groups[0].place, shard.replicas.engine.config) if has_stock else None
    floating = (item for item in named.items() if item[1].is_floating_point() or item[1].is_complex())
    table = Table(shard.replicas, "model", floating, shard)
    owner = synchronizer_for(table, Source(weakref.ref(model), stock=stock), choice, pace)
    watch_parameters(averager := Averager(owner, 1), list(table.names), on_reduced_shard)
    averager.stand_aside = functools.partial(passes.exchange_now, averager)
    for group in groups:
        if group.replicas is not None:
            group.replicas = _LeftToPsrt(group.replicas, owner)
    watch_fsdp()
    fsdp_reduction.before_reducing(_hand_back_if_hooked)
    if owner.pacer:
        ModelSteps(owner, model)
        fsdp_forward.before_forward(_before_forward)
    log_summary(steer(owner))
    return owner


def _before_forward(root: torch.nn.Module) -> None:
    first = next((p for group in _compat.fsdp_groups(root) for p in group.parameters), None)
    if first is not None and (owner := owner_of(first)) and owner.model_steps:
        owner.model_steps.before_forward()


def spans_machines() -> bool:
    """Whether torch's default group does."""
    engine = sessions.current().engine
    return dist.get_world_size() == engine.size > engine.config.local_size and not engine.config.min_workers


def objection_to_full_sharding(groups: list[FsdpGroup], choice: Choice, pace: Any) -> str:
    if pace:
        return 'local steps need a replica on each machine: give the mesh the dimensions ("replicate", "shard")'
    return choice.objection_to_full_sharding() or next(filter(None, map(fsdp_collectives.objection_to, groups)), "")


def average_shards(model: torch.nn.Module, compression: Any, pace: Any) -> Synchronizer:
    refuse_async("register_hook")
    choice, pace, groups = choose_for_gradients(compression), pace_of_model(pace), _compat.fsdp_groups(model)
    for group in groups:
        group.reshard()
    named = _compat.fsdp_names(model, groups)
    if any(map(belongs_to_model, parameters := set(named.values()))):
        raise SetupError("register_hook has been called for this model already: use set_compression to change codecs")
    refuse_sparse(model, parameters)
    sessions.start()
    if (whole := fsdp_collectives.over_all_ranks(groups)) and spans_machines():
        if objection := objection_to_full_sharding(whole, choice, pace):
            raise SetupError(f"this model is sharded over all ranks, and psrt cannot carry it: {objection}")
        owner = fsdp_collectives.take_over(model, whole, choice)
    else:
        owner = take_over(model, groups, named, find_shard(named, _replicas_in_mesh(groups)), choice, pace)
    if outside := [name for name, p in model.named_parameters() if p.requires_grad and p not in parameters]:
        owner.table.log(
            f"{len(outside)} parameters, such as {outside[0]!r}, are outside FSDP, so nothing averages them"
        )
    return owner
