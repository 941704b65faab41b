"""psrt's state in `torch.distributed.checkpoint`, which keeps only what it knows of a `state_dict()`."""

import functools
import io
import re
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from psrt.errors import SetupError
from psrt.log import logger
from psrt.torch import _compat
from psrt.torch._c10d.gathers import gather_objects
from psrt.torch._codecs.carried_state import (
    KEY,
    MODELS_KEY,
    MODELS_VERSION,
    PACE_KEY,
    Carrier,
    loaded_for_models,
    unpacked,
)
from psrt.torch._gradients.gradients import Gradients, owner_of
from psrt.torch._runtime import sessions
from psrt.torch._sharded.replicas import place_of

_VERSION = MODELS_VERSION  # it lists models in the same order
_KEYS = KEY, PACE_KEY, MODELS_KEY

Optimizers = Sequence[torch.optim.Optimizer]


class HasOwnState:
    """An optimizer whose `state_dict()` has psrt's keys beside torch's."""

    def _own_state(self) -> dict[str, Any]:
        raise NotImplementedError

    def _load_own_state(self, state: Mapping[str, Any]) -> None:
        raise NotImplementedError

    def _before_distributed_save(self) -> None:
        pass


def _owners_of(optimizers: Optimizers) -> list[Gradients]:
    owners = {owner_of(p) for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
    return sorted(filter(None, owners), key=lambda gradients: gradients.serial)


def _models_of(optimizers: Optimizers) -> list[Gradients]:
    """A model's dictionary holds only tensors here, so its codecs' state goes with its optimizer's."""
    return [owner for owner in _owners_of(optimizers) if owner.kind == "model" and owner.may_have_state]


def _shards_of(optimizers: Optimizers) -> str:
    """Ranks with other shards have other states, and a checkpoint keeps one rank's value for each key."""
    return ", ".join(sorted({owner.shard for owner in _owners_of(optimizers) if owner.shard}))


def _waiting_in(optimizers: Optimizers) -> list[Mapping[str, Any]]:
    """What has been loaded for models that psrt attaches to when they first train."""
    loaded = (item for optimizer in optimizers for item in sorted(loaded_for_models.get(optimizer, {}).items()))
    return [state for key, state in loaded if key != "version" and isinstance(state, Mapping)]


def _packed(optimizers: list[dict[str, Any]], models: Sequence[Any], version: int = _VERSION) -> bytes:
    """One value of a type that every option passes on as it is."""
    file = io.BytesIO()
    torch.save({"version": version, "optimizers": optimizers, "models": models}, file)
    return file.getvalue()


def _unpacked(saved: bytes) -> dict[str, Any]:
    own: dict[str, Any] = torch.load(io.BytesIO(saved), "cpu", weights_only=True)
    if own["version"] not in (1, _VERSION):
        raise SetupError(
            f"psrt's part of the checkpoint has version {own['version']!r}; this psrt reads up to {_VERSION}"
        )
    return own


def _after_get(optimizers: Optimizers, state: dict[str, Any], is_full: bool) -> None:
    """A full state is for one rank to write, and may be empty on all but rank 0."""
    siblings = next((owner.sharding.siblings for owner in _owners_of(optimizers) if owner.sharding and is_full), None)
    if not (state or (siblings and 0 in siblings.members)):
        return
    for optimizer in optimizers:
        if isinstance(optimizer, HasOwnState):
            optimizer._before_distributed_save()
    own = [optimizer._own_state() if isinstance(optimizer, HasOwnState) else {} for optimizer in optimizers]
    models = [Carrier(gradients, gradients.settled) for gradients in _models_of(optimizers)]
    if any(own) or models:
        by_shard = {_shards_of(optimizers): _packed(own, models)}
    else:
        waiting = _waiting_in(optimizers)
        version = min(
            (loaded_for_models[each]["version"] for each in optimizers if each in loaded_for_models), default=0
        )
        labels = {each.get("shard", "") for each in waiting}
        by_shard = {
            label: _packed(own, [each for each in waiting if each.get("shard", "") == label], version)
            for label in labels
        }
    if siblings and by_shard:
        name = sessions.current().next_name(f"checkpoint{siblings.series}")
        by_shard = {label: saved for each in gather_objects(siblings, name, by_shard) for label, saved in each.items()}
    if state and by_shard:
        state[KEY] = by_shard.get("", by_shard)


def _around_set(
    optimizers: Optimizers, state: dict[str, Any] | None, from_rank_0: bool, load: Callable[[Any], None]
) -> None:
    received = [state and state.get(KEY)]
    if from_rank_0:
        dist.broadcast_object_list(received, 0)
    by_shard = received[0] if isinstance(received[0], Mapping) else {"": received[0]} if received[0] else {}
    models, shards = _models_of(optimizers), _shards_of(optimizers)
    is_attached = bool(models) or any(isinstance(optimizer, HasOwnState) for optimizer in optimizers)
    if is_attached and by_shard and shards not in by_shard:
        logger.warning("the codecs' state in the checkpoint is unused: it holds none for %s", shards or "a whole model")
    parts = [_unpacked(saved) for label, saved in by_shard.items() if label == shards or not is_attached]
    own = parts[0] if parts else {"optimizers": [], "models": []}
    of_models = [unpacked(*pair) for pair in zip(models, own["models"], strict=False)]
    load(state and {key: value for key, value in state.items() if key != KEY})
    for optimizer, its_own in zip(optimizers, own["optimizers"], strict=False):
        if isinstance(optimizer, HasOwnState):
            optimizer._load_own_state(its_own)
    for gradients, loaded in zip(models, of_models, strict=False):
        gradients.loaded = loaded
    if own["models"] and not models:  # they may be adopted when they start to train
        loaded_for_models[optimizers[0]] = {"version": own["version"]} | {
            f"{index} of {each['shard']}" if "shard" in each else str(index): each
            for part in parts
            for index, each in enumerate(part["models"])
        }


def _place_in(label: object) -> str | None:
    found = re.search(r"shard ([\d/ ]+) \(", str(label))
    return found and found[1]


def _fit_template(template: Any, stored: list[tuple[Any, ...]]) -> None:
    """A rank reads only the states of shards like those that it is loading."""
    places = {place_of(leaf) for leaf in _compat.tree_leaves(template) if _compat.is_dtensor(leaf)}
    of_shards = [path for path in stored if any(map(_place_in, path[:-1]))]
    of_others = [path for path in of_shards if places and places.isdisjoint(map(_place_in, path[:-1]))]
    if len(of_others) == len(of_shards):
        del of_others[:1]  # so that loading can say why nothing fits
    skipped = set(map(id, of_others))
    _make_room(template, [path for path in stored if id(path) not in skipped])


def _make_room(template: Any, stored: list[tuple[Any, ...]]) -> None:
    """`dcp.load` fills only the keys that it is given, and fails on others. So give it those that were saved."""
    if isinstance(template, list):
        return _make_room(dict(enumerate(template)), stored)
    if not isinstance(template, MutableMapping):
        return
    if not any(str(key).partition(".")[0] == "param_groups" for key in template):
        for key, inner in template.items():
            _make_room(inner, [path[1:] for path in stored if str(path[0]) == str(key)])
        return
    template.update({key: {} for key in _KEYS if key in template})
    for *keys, room in stored:
        if keys[0] in _KEYS:
            functools.reduce(lambda parent, key: parent.setdefault(key, {}), keys[:-1], template)[keys[-1]] = room


@functools.cache
def install() -> None:
    _compat.extend_checkpoint_helpers(_after_get, _around_set)
    _compat.before_checkpoint_loads(_fit_template)
