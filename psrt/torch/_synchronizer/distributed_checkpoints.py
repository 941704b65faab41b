"""psrt's state in `torch.distributed.checkpoint`, which keeps only what it knows of a `state_dict()`."""

import functools
import io
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from psrt.log import logger
from psrt.torch import _compat
from psrt.torch._c10d.gathers import gather_objects
from psrt.torch._c10d.replicas import ShardLabel, place_of
from psrt.torch._patches import checkpoint_helpers, checkpoint_loader
from psrt.torch._runtime import sessions
from psrt.torch._synchronizer import carried_state, stored
from psrt.torch._synchronizer.carried_state import Carrier
from psrt.torch._synchronizer.synchronizer import Synchronizer, owner_of

Optimizers = Sequence[torch.optim.Optimizer]


class HasOwnState:
    """An optimizer whose `state_dict()` has psrt's keys beside torch's."""

    def _add_own_state(self, state: dict[str, Any], is_for_all: bool) -> None:
        raise NotImplementedError

    def _load_own_state(self, own: Mapping[str, Any]) -> None:
        raise NotImplementedError


def _owners_of(optimizers: Optimizers) -> list[Synchronizer]:
    owners = {owner_of(p) for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
    return sorted(filter(None, owners), key=lambda owner: owner.table.serial)


def _models_of(optimizers: Optimizers) -> list[Synchronizer]:
    """A model's dictionary holds only tensors here, so its state goes with its optimizer's."""
    return [owner for owner in _owners_of(optimizers) if owner.table.is_model and owner.table.may_have_state]


def _shards_of(optimizers: Optimizers) -> str:
    """Ranks with other shards have other states, and a checkpoint keeps one rank's value for each key."""
    return ", ".join(sorted({owner.table.shard for owner in _owners_of(optimizers) if owner.table.shard}))


def _packed(optimizers: list[dict[str, Any]], models: Sequence[Any], by_first_forward: bool = False) -> bytes:
    """One value of a type that every option passes on as it is."""
    own = {"version": stored.VERSION, "optimizers": optimizers, "models": models, "by_first_forward": by_first_forward}
    torch.save(own, file := io.BytesIO())
    return file.getvalue()


def _unpacked(saved: bytes) -> dict[str, Any]:
    own: dict[str, Any] = torch.load(io.BytesIO(saved), "cpu", weights_only=True)
    stored.check_version(own, "psrt's part of the checkpoint")
    return {"by_first_forward": own["version"] == 1, **own, "models": list(map(stored.of_model, own["models"]))}


def _waiting_in(optimizers: Optimizers, own: list[dict[str, Any]]) -> dict[str, bytes]:
    """What has been loaded for models that psrt attaches to when they first train."""
    loaded, by_shard = [carried_state.unclaimed.get(each, {}) for each in optimizers], dict[str, list[Any]]()
    for owner, states in (item for each in loaded for item in sorted(each.get("states", {}).items())):
        for shard, state in states.items() if owner != stored.OWN else ():
            by_shard.setdefault("" if shard == stored.WHOLE else shard, []).append(state)
    by_first_forward = any(each.get("by_first_forward") for each in loaded)
    return {shard: _packed(own, models, by_first_forward) for shard, models in by_shard.items()}


def _after_get(optimizers: Optimizers, state: dict[str, Any], is_full: bool) -> None:
    """A full state is for one rank to write, and may be empty on all but rank 0."""
    shardings = (owner.table.sharding for owner in _owners_of(optimizers) if is_full)
    siblings = next((sharding.siblings for sharding in shardings if sharding), None)
    if not (state or (siblings and 0 in siblings.members)):
        return
    own: list[dict[str, Any]] = [{} for _ in optimizers]
    for optimizer, its_own in zip(optimizers, own, strict=True):
        if isinstance(optimizer, HasOwnState):
            optimizer._add_own_state(its_own, is_for_all=True)
    # A full state goes to every rank, where all shards of a copy of the weights would not fit.
    models = [Carrier(owner, with_gathered=not is_full) for owner in _models_of(optimizers)]
    by_shard = {_shards_of(optimizers): _packed(own, models)} if any(own) or models else _waiting_in(optimizers, own)
    if siblings and by_shard:
        name = sessions.current().next_name(f"checkpoint{siblings.series}")
        by_shard = {label: saved for each in gather_objects(siblings, name, by_shard) for label, saved in each.items()}
    if state and by_shard:
        state[stored.KEY] = by_shard.get("", by_shard)


def _around_set(
    optimizers: Optimizers, state: dict[str, Any] | None, from_rank_0: bool, load: Callable[[Any], None]
) -> None:
    received = [state and state.get(stored.KEY)]
    if from_rank_0:
        dist.broadcast_object_list(received, 0)
    by_shard = received[0] if isinstance(received[0], Mapping) else {"": received[0]} if received[0] else {}
    models, shards = _models_of(optimizers), _shards_of(optimizers)
    is_attached = bool(models) or any(isinstance(optimizer, HasOwnState) for optimizer in optimizers)
    if is_attached and by_shard and shards not in by_shard:
        logger.warning("psrt's state in the checkpoint is unused: it holds none for %s", shards or "a whole model")
    parts = [_unpacked(saved) for label, saved in by_shard.items() if label == shards or not is_attached]
    own = parts[0] if parts else {"optimizers": [], "models": []}
    of_models = [carried_state.unpacked(*pair) for pair in zip(models, own["models"], strict=False)]
    load(state and {key: value for key, value in state.items() if key != stored.KEY})
    for optimizer, its_own in zip(optimizers, own["optimizers"], strict=False):
        if isinstance(optimizer, HasOwnState):
            optimizer._load_own_state(stored.of_optimizer(its_own))
    for owner, loaded in zip(models, of_models, strict=False):
        carried_state.load(owner, loaded)
    if own["models"] and not models:  # they may be adopted when they start to train
        states: dict[str, dict[str, Any]] = {}
        for index, each in (item for part in parts for item in enumerate(part["models"])):
            states.setdefault(str(index), {})[each.get("shard") or stored.WHOLE] = each
        carried_state.unclaimed[optimizers[0]] = {"states": states, "by_first_forward": own["by_first_forward"]}


def _fit_template(template: Any, paths: list[tuple[Any, ...]]) -> None:
    """A rank reads only the states of shards like those that it is loading."""
    places = {place_of(leaf) for leaf in _compat.tree_leaves(template) if _compat.is_dtensor(leaf)}
    labels = ((path, list(filter(None, map(ShardLabel.of_key, path[:-1])))) for path in paths)
    of_shards = [(path, {label.place for label in found}) for path, found in labels if found]
    of_others = [path for path, its_places in of_shards if places and places.isdisjoint(its_places)]
    if len(of_others) == len(of_shards):
        del of_others[:1]  # so that loading can say why nothing fits
    skipped = set(map(id, of_others))
    _make_room(template, [path for path in paths if id(path) not in skipped])


def _make_room(template: Any, paths: list[tuple[Any, ...]]) -> None:
    """`dcp.load` fills only the keys that it is given, and fails on others. So give it those that were saved."""
    if isinstance(template, list):
        return _make_room(dict(enumerate(template)), paths)
    if not isinstance(template, MutableMapping):
        return
    if not any(str(key).partition(".")[0] == "param_groups" for key in template):
        for key, inner in template.items():
            _make_room(inner, [path[1:] for path in paths if str(path[0]) == str(key)])
        return
    template.update({key: {} for key in stored.KEYS if key in template})
    for *keys, room in paths:
        if keys[0] in stored.KEYS:
            functools.reduce(lambda parent, key: parent.setdefault(key, {}), keys[:-1], template)[keys[-1]] = room


def install() -> None:
    checkpoint_helpers.extend(_after_get, _around_set)
    checkpoint_loader.before_loading(_fit_template, stored.KEYS)
