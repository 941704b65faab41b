"""psrt's state in `torch.distributed.checkpoint`, which keeps only what it knows of a `state_dict()`."""

import functools
import io
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import torch

from psrt.errors import SetupError
from psrt.log import logger
from psrt.torch import _compat
from psrt.torch._c10d.broadcasts import copy_object
from psrt.torch._c10d.collectives import Group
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

_VERSION = 1
_KEYS = KEY, PACE_KEY, MODELS_KEY

Optimizers = Sequence[torch.optim.Optimizer]
before_helpers: list[Callable[[torch.nn.Module], None]] = []  # each gets the model whose optimizer is saved or loaded


class HasOwnState:
    """An optimizer whose `state_dict()` has psrt's keys beside torch's."""

    def _own_state(self) -> dict[str, Any]:
        raise NotImplementedError

    def _load_own_state(self, state: Mapping[str, Any]) -> None:
        raise NotImplementedError

    def _before_distributed_save(self) -> None:
        pass


def _models_of(optimizers: Optimizers) -> list[Gradients]:
    """A model's dictionary holds only tensors here, so its codecs' state goes with its optimizer's."""
    owners = {owner_of(p) for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
    models = (owner for owner in owners if owner and owner.kind == "model" and owner.may_have_state)
    return sorted(models, key=lambda gradients: gradients.serial)


def _shards_of(optimizers: Optimizers) -> str:
    """Ranks with other shards have other states, and a checkpoint keeps one rank's value for each key."""
    owners = {owner_of(p) for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
    return ", ".join(sorted({owner.shard for owner in owners if owner and owner.shard}))


def _after_get(model: torch.nn.Module, optimizers: Optimizers, state: dict[str, Any]) -> None:
    for prepare in before_helpers:
        prepare(model)
    for optimizer in optimizers:
        if isinstance(optimizer, HasOwnState):
            optimizer._before_distributed_save()
    own = [optimizer._own_state() if isinstance(optimizer, HasOwnState) else {} for optimizer in optimizers]
    models = [Carrier(gradients, gradients.settled) for gradients in _models_of(optimizers)]
    if any(own) or models:
        file = io.BytesIO()  # one value of a type that every option passes on as it is
        torch.save({"version": _VERSION, "optimizers": own, "models": models}, file)
        shards = _shards_of(optimizers)
        state[KEY] = {shards: file.getvalue()} if shards else file.getvalue()


def _around_set(
    model: torch.nn.Module,
    optimizers: Optimizers,
    state: dict[str, Any],
    from_rank_0: bool,
    load: Callable[[dict[str, Any]], None],
) -> None:
    for prepare in before_helpers:
        prepare(model)
    saved, models = state.get(KEY), _models_of(optimizers)
    if from_rank_0 and (models or any(isinstance(optimizer, HasOwnState) for optimizer in optimizers)):
        session = sessions.current()
        saved = copy_object(lambda: state.get(KEY), Group.everyone(session.engine), 0, session.next_name("checkpoint"))
    shards = _shards_of(optimizers)
    if saved and not (saved := (saved if isinstance(saved, Mapping) else {"": saved}).get(shards)):
        logger.warning("the codecs' state in the checkpoint is unused: it holds none for %s", shards or "a whole model")
    own = torch.load(io.BytesIO(saved), "cpu", weights_only=True) if saved else {"optimizers": [], "models": []}
    if saved and own["version"] != _VERSION:
        raise SetupError(f"psrt's part of the checkpoint has version {own['version']!r}; this psrt reads {_VERSION}")
    of_models = [unpacked(*pair) for pair in zip(models, own["models"], strict=False)]
    load({key: value for key, value in state.items() if key != KEY})
    for optimizer, its_own in zip(optimizers, own["optimizers"], strict=False):
        if isinstance(optimizer, HasOwnState):
            optimizer._load_own_state(its_own)
    for gradients, loaded in zip(models, of_models, strict=False):
        gradients.loaded = loaded
    if own["models"] and not models:  # they may be adopted when they start to train
        numbered = {str(index): its_own for index, its_own in enumerate(own["models"])}
        loaded_for_models[optimizers[0]] = {"version": MODELS_VERSION, **numbered}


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
    wanted = set(template[KEY]) if isinstance(template.get(KEY), Mapping) else set()
    of_others = [path for path in stored if len(path) > 2 and "shard " in str(path[1]) and path[1] not in wanted]
    if not any("shard " in str(path[1]) and path[1] in wanted for path in stored):
        del of_others[:1]  # so that loading can say why nothing fits
    template.update({key: {} for key in _KEYS if key in template})
    for *keys, room in (path for path in stored if not any(path is other for other in of_others)):
        if keys[0] in _KEYS:
            functools.reduce(lambda parent, key: parent.setdefault(key, {}), keys[:-1], template)[keys[-1]] = room


@functools.cache
def install() -> None:
    _compat.extend_checkpoint_helpers(_after_get, _around_set)
    _compat.before_checkpoint_loads(_make_room)
