"""FSDP2's replicate dimension through psrt. FSDP calls each shard's hooks once it has reduced inside the machine."""

import weakref
from typing import Any

import torch
import torch.distributed as dist

from psrt.errors import SetupError
from psrt.torch import _compat
from psrt.torch._c10d.process_group import ProcessGroup
from psrt.torch._codecs.choice import Choice, choose_for_gradients
from psrt.torch._codecs.control import steer
from psrt.torch._compat import FsdpGroup
from psrt.torch._gradients.gradients import Gradients, disown, owner_of
from psrt.torch._gradients.stock import stock_for
from psrt.torch._gradients.summary import log_summary
from psrt.torch._optim.averager import Averager, belongs_to_ddp, stop_averaging
from psrt.torch._relaxed.paces import refuse_async
from psrt.torch._runtime import sessions
from psrt.torch._sharded.replicas import Shard, find_shard, job_ranks


class _LeftToPsrt(ProcessGroup):
    """Takes the place of the replicas' group, and sends nothing. FSDP still divides by its size."""

    def __init__(self, replicas: dist.ProcessGroup, gradients: Gradients) -> None:
        super().__init__(f"in place of {replicas.group_name}", job_ranks(dist.get_process_group_ranks(replicas)))
        self.original, self._gradients = replicas, weakref.ref(gradients)

    def allreduce(self, tensors: Any, opts: Any = None, op: Any = None) -> Any:  # type: ignore[override]
        if (gradients := self._gradients()) and gradients.goes_by_stock():
            return self.original.allreduce(tensors, opts)
        if opts.reduceOp != dist.ReduceOp.AVG:  # psrt takes a mean later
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
            owner.log(f"{group.name!r} is left to torch: {objection}")
        for parameter in group.parameters:
            stop_averaging(parameter)
            disown(parameter)


def take_over(
    model: torch.nn.Module, groups: list[FsdpGroup], named: dict[str, torch.Tensor], shard: Shard, choice: Choice
) -> Gradients:
    gradients = Gradients(shard.replicas, "model", choice, shard=shard)
    gradients.module = weakref.ref(model)
    if groups and all(group.replicas is not None for group in groups):
        gradients.stock = stock_for(groups[0].replicas, groups[0].place, shard.replicas.engine.config)
    Averager(gradients, 1).watch(named.items())
    for group in groups:
        if group.replicas is not None:
            group.replicas = _LeftToPsrt(group.replicas, gradients)
    _compat.before_fsdp_reduces(_hand_back_if_hooked)
    log_summary(steer(gradients))
    return gradients


def average_shards(model: torch.nn.Module, compression: Any) -> Gradients:
    refuse_async("register_hook")
    choice, groups = choose_for_gradients(compression), _compat.fsdp_groups(model)
    for group in groups:
        group.reshard()
    named = _compat.fsdp_names(model, groups)
    if any(map(belongs_to_ddp, parameters := set(named.values()))):
        raise SetupError("register_hook has been called for this model already: use set_compression to change codecs")
    refuse_sparse(model, parameters)
    sessions.start()
    gradients = take_over(model, groups, named, find_shard(named, _replicas_in_mesh(groups)), choice)
    if outside := [name for name, p in model.named_parameters() if p.requires_grad and p not in parameters]:
        gradients.log(f"{len(outside)} parameters, such as {outside[0]!r}, are outside FSDP, so nothing averages them")
    return gradients
