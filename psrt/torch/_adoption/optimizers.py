"""Finds an adopted model's optimizers and loss scaler, and puts its state into the optimizers' dictionaries."""

import weakref
from typing import Any

import torch

from psrt.torch import _compat
from psrt.torch._patches import grad_scaler, optimizer_construction, optimizer_state
from psrt.torch._synchronizer import carried_state, stored
from psrt.torch._synchronizer.carried_state import Carrier
from psrt.torch._synchronizer.synchronizer import Synchronizer, owner_of

Optimizer = torch.optim.Optimizer


class _ScalerOfThisPass:
    """Whichever has scaled a loss since the last forward pass."""

    scaler: Any = None

    def get_scale(self) -> float:
        return float(self.scaler.get_scale()) if self.scaler else 0.0


_in_use = _ScalerOfThisPass()
_scalers_announced: "weakref.WeakSet[Any]" = weakref.WeakSet()
_models: "list[weakref.ref[Synchronizer]]" = []
_attached: "weakref.WeakKeyDictionary[Optimizer, list[weakref.ref[Synchronizer]]]" = weakref.WeakKeyDictionary()
_in_forward_order: "weakref.WeakKeyDictionary[torch.nn.Module, set[int]]" = weakref.WeakKeyDictionary()
_has_news = False


def _alive(references: "list[weakref.ref[Synchronizer]]") -> list[Synchronizer]:
    """Without those that a new wrapper has replaced, whether or not this rank has collected them yet."""
    found = (owner for reference in references if (owner := reference()))
    return [owner for owner in found if any(owner_of(parameter) is owner for parameter in owner.table.names)]


def notice(optimizer: Optimizer) -> None:
    """It is new, or has new parameters."""
    global _has_news
    _attached.setdefault(optimizer, [])
    optimizer_state.after_saving(type(optimizer), _add_state)
    optimizer_state.after_loading(type(optimizer), carried_state.on_optimizer_loaded)
    _has_news = True


def known() -> list[Optimizer]:
    return list(_attached)


def watch_construction() -> None:
    optimizer_construction.after_new_parameters(notice)


def watch_scalers() -> None:
    grad_scaler.after_scaling(_on_scaling)


def _on_scaling(scaler: Any) -> None:
    _in_use.scaler = scaler
    if scaler not in _scalers_announced and scaler.is_enabled() and (models := _alive(_models)):
        _scalers_announced.add(scaler)
        models[-1].table.announce(f"found its {type(scaler).__name__}")


def follow(owner: Synchronizer) -> None:
    global _has_news
    _models[:], _has_news = map(weakref.ref, [*_alive(_models), owner]), True
    owner.lockstep.attach(None, _in_use)
    _catch_up()
    if _in_use.scaler:
        _on_scaling(_in_use.scaler)


def before_pass() -> None:
    if _compat.backward_pass_number() < 0:  # activation checkpointing repeats a forward pass
        _in_use.scaler = None
        _catch_up()


def _catch_up() -> None:
    global _has_news
    if _has_news:
        _has_news = False
        for optimizer in list(_attached):
            _attach(optimizer)
    for optimizer in [each for each in carried_state.unclaimed if isinstance(each, Optimizer)]:
        _claim_loaded(optimizer)


def _attach(optimizer: Optimizer) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for owner in _alive(_models):
        if owner not in _alive(_attached[optimizer]) and any(p in owner.table.names for p in parameters):
            _attached[optimizer] = [*map(weakref.ref, _alive(_attached[optimizer])), weakref.ref(owner)]
            owner.lockstep.settle()
            owner.lockstep.attach(optimizer, None)
            owner.table.announce(f"found its {type(optimizer).__name__}")


def _add_state(optimizer: Optimizer, state: dict[str, Any]) -> None:
    if optimizer not in _attached or "param_groups" not in state:
        return
    _claim_loaded(optimizer)
    if (waiting := carried_state.unclaimed.get(optimizer, {})).get("states"):
        state[stored.KEY] = {**waiting, "version": stored.VERSION, "states": dict(waiting["states"])}
    for index, owner in enumerate(_alive(_attached[optimizer])):
        if owner.table.may_have_state:
            carried_state.add_to_optimizers(state, str(index), Carrier(owner))


def note_forward(model: torch.nn.Module) -> None:
    """Its first."""
    _in_forward_order[model] = {id(parameter) for parameter in model.parameters()}


def _index_in_version_1(optimizer: Optimizer, owner: Synchronizer) -> int:
    trained, own = {id(p) for group in optimizer.param_groups for p in group["params"]}, set(map(id, owner.table.names))
    models = list(dict.fromkeys(frozenset(ids) for ids in _in_forward_order.values() if ids & trained))
    return next((index for index, ids in enumerate(models) if ids & own), 0)


def _claim_loaded(optimizer: Optimizer) -> None:
    """A model that has yet to train finds its part later."""
    loaded = carried_state.unclaimed.get(optimizer, {})
    for index, owner in enumerate(_alive(_attached.get(optimizer, [])) if loaded.get("states") else ()):
        index = _index_in_version_1(optimizer, owner) if loaded.get("by_first_forward") else index
        if by_shard := loaded["states"].pop(str(index), None):
            carried_state.load(owner, carried_state.own_among(owner, by_shard))
