"""Takes up models under `fully_shard`. As under DDP, a model gets its name when it first communicates."""

import functools
import weakref
from collections import Counter

import torch
import torch.distributed as dist

from psrt.torch import _compat
from psrt.torch._adapters import fsdp, fsdp_collectives
from psrt.torch._adapters.model_steps import pace_of_model
from psrt.torch._adoption import models, optimizers, presence
from psrt.torch._autograd.shard_hooks import watch_fsdp
from psrt.torch._c10d import replicas
from psrt.torch._compat import FsdpGroup
from psrt.torch._patches import fsdp_forward, fsdp_reduction
from psrt.torch._runtime import sessions
from psrt_autoload.imports import when_imported

_NO_REPLICAS = "its mesh has no replicate dimension, and psrt carries that only for a whole model over all ranks"
_ONE_MACHINE = "it is sharded inside one machine, so nothing crosses a network"

# By the groups of parameters of each model that has yet to communicate.
_roots: "weakref.WeakKeyDictionary[object, weakref.ref[torch.nn.Module]]" = weakref.WeakKeyDictionary()


def _on_forward(root: torch.nn.Module) -> None:
    if models.is_new(root):
        groups = _compat.fsdp_groups(root)
        fsdp.refuse_sparse(root, {p for group in groups for p in group.parameters})  # FSDP would fail later
        if whole := fsdp_collectives.over_all_ranks(groups):
            _await_first_gather(root, whole)
        else:
            _roots.update({group.key: weakref.ref(root) for group in groups})
    optimizers.before_pass()


def _await_first_gather(root: torch.nn.Module, groups: list[FsdpGroup]) -> None:
    objections = list(map(fsdp_collectives.objection_to, groups))
    carried = [group for group, objection in zip(groups, objections, strict=True) if not objection]
    if models.is_free(root, (parameter for group in groups for parameter in group.parameters), even_frozen=True):
        _name_those_left(type(root).__name__, groups, objections)
        fsdp_collectives.after_first_gather(carried, functools.partial(_take_up_whole, root, carried))


def _take_up_whole(root: torch.nn.Module, groups: list[FsdpGroup]) -> None:
    name, is_speaker = type(root).__name__, dist.get_rank() == 0
    presence.give_up_on_absentees(list(range(dist.get_world_size())))
    if objection := models.objection_to_job() or _ONE_MACHINE * (not fsdp.spans_machines()):
        return models.leave_alone(name, objection, is_speaker)
    choice, pace = models.settings_for(root)
    if objection := fsdp.objection_to_full_sharding(groups, choice, pace_of_model(pace)):
        return models.leave_alone(name, objection, is_speaker)
    models.announce(fsdp_collectives.take_over(root, groups, choice), name, root, groups[0].shard_group)


def _name_those_left(name: str, groups: list[FsdpGroup], objections: list[str]) -> None:
    for objection, count in Counter(filter(None, objections)).items():
        layer = groups[objections.index(objection)].name
        what = name if count == len(groups) else f"{layer!r}{f' and {count - 1} more' * (count > 1)} of {name}"
        models.leave_alone(what, objection, dist.get_rank() == 0)


def _objections(groups: list[FsdpGroup]) -> list[str]:
    """For each group. psrt carries those with the commonest replicas."""
    sizes = Counter[tuple[int, ...]]()
    for group in groups:
        if len(ranks := tuple(_compat.ranks_of(group.replicas))) > 1:
            sizes[ranks] += sum(parameter.numel() for parameter in group.parameters if parameter.requires_grad)
    commonest = max(sizes, key=sizes.__getitem__, default=None)

    def objection(group: FsdpGroup) -> str:
        if (ranks := tuple(_compat.ranks_of(group.replicas))) != commonest:
            return "other ranks replicate it than the rest of the model" if len(ranks) > 1 else _NO_REPLICAS
        return fsdp.objection_to_hooks(group) or models.objection_to_parameters(group.parameters)

    return list(map(objection, groups))


def _objection_to_layout(named: dict[str, torch.Tensor], among: list[int]) -> str:
    if max(parameter.device_mesh.size() for parameter in named.values()) < dist.get_world_size():  # type: ignore[attr-defined]
        return "only some ranks hold it, as in a pipeline. Call psrt.torch.register_hook on every stage"
    machine_of = sessions.current().engine.topology.machine_of
    sets = replicas.replica_sets(named, among)
    if len(set(machine_of)) > 1 and any(len({machine_of[rank] for rank in ranks}) == 1 for ranks in sets):
        return 'its replicas share a machine. Give the mesh ("replicate", "shard") the shape (machines, ranks on each)'
    return ""


def _before_reducing(first: FsdpGroup) -> None:
    if first.key not in _roots or (root := _roots[first.key]()) is None:
        return
    groups, name, is_speaker = _compat.fsdp_groups(root), type(root).__name__, dist.get_rank() == 0
    for group in groups:
        _roots.pop(group.key, None)
    if not models.is_free(root, (parameter for group in groups for parameter in group.parameters)):
        return
    objections = _objections(groups := [group for group in groups if group.parameters])
    carried = [group for group, objection in zip(groups, objections, strict=True) if not objection]
    if not carried:
        return models.leave_alone(name, objections[0], is_speaker)
    named, among = _compat.fsdp_names(root, carried), _compat.ranks_of(carried[0].replicas)
    if objection := models.objection_to_job() or _objection_to_layout(named, among):
        return models.leave_alone(name, objection, is_speaker)
    torchs_group, (choice, pace) = carried[0].replicas, models.settings_for(root)
    owner = fsdp.take_over(root, carried, named, replicas.shard_in_mesh(named, among), choice, pace_of_model(pace))
    models.announce(owner, name, root, torchs_group)
    _name_those_left(name, groups, objections)


def watch() -> None:
    def patch(_: object) -> None:
        watch_fsdp()
        fsdp_forward.before_forward(_on_forward)
        fsdp_reduction.before_reducing(_before_reducing)

    when_imported(_compat.FSDP_STATE_MODULE, patch)
