"""Finds an adopted model's optimizers and loss scaler, and puts its codecs' state into the optimizers' dictionaries."""

import functools
import inspect
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch

from psrt.errors import SetupError
from psrt.torch import _compat
from psrt.torch._codecs import carried_state
from psrt.torch._codecs.carried_state import MODELS_KEY, MODELS_VERSION, Carrier
from psrt.torch._gradients.gradients import Gradients, owner_of

Optimizer = torch.optim.Optimizer


class _ScalerOfThisPass:
    """Whichever has scaled a loss since the last forward pass."""

    scaler: Any = None

    def get_scale(self) -> float:
        return float(self.scaler.get_scale()) if self.scaler else 0.0


_in_use = _ScalerOfThisPass()
_scalers_announced: "weakref.WeakSet[Any]" = weakref.WeakSet()
_models: "list[weakref.ref[Gradients]]" = []
_attached: "weakref.WeakKeyDictionary[Optimizer, list[weakref.ref[Gradients]]]" = weakref.WeakKeyDictionary()
_in_forward_order: "weakref.WeakKeyDictionary[torch.nn.Module, set[int]]" = weakref.WeakKeyDictionary()
_watched: set[tuple[type, str]] = set()
_has_news = False


def _alive(references: "list[weakref.ref[Gradients]]") -> list[Gradients]:
    """Without those that a new wrapper has replaced, whether or not this rank has collected them yet."""
    found = (gradients for reference in references if (gradients := reference()))
    return [gradients for gradients in found if any(owner_of(parameter) is gradients for parameter in gradients.names)]


def notice(optimizer: Optimizer) -> None:
    """It is new, or has new parameters."""
    global _has_news
    _attached.setdefault(optimizer, [])
    _watch_state_dicts(type(optimizer))
    _has_news = True


def _watch_state_dicts(kind: type[Optimizer]) -> None:
    """On the class that defines each method, since some never call torch's, and so run none of its hooks."""
    for name, watched in (("state_dict", _saving), ("load_state_dict", _loading)):
        owner = next(base for base in kind.__mro__ if name in vars(base))
        if inspect.isfunction(method := vars(owner)[name]) and (owner, name) not in _watched:
            _watched.add((owner, name))
            setattr(owner, name, functools.wraps(method)(watched(method)))


def _saving(method: Callable[..., Any]) -> Callable[..., Any]:
    def state_dict(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        state = method(self, *args, **kwargs)
        if self in _attached and isinstance(state, dict) and "param_groups" in state:
            _add_state(self, state)
        return state

    return state_dict


def _loading(method: Callable[..., Any]) -> Callable[..., Any]:
    def load_state_dict(self: Optimizer, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(self, state_dict, *args, **kwargs)
        if isinstance(state_dict, Mapping):
            carried_state.note_loaded_models(self, state_dict)
        return result

    return load_state_dict


def watch_construction() -> None:
    _compat.after_optimizer_gains_parameters(notice)


def watch_scalers() -> None:
    _compat.when_scaler_scales(_on_scaling)


def _on_scaling(scaler: Any) -> None:
    _in_use.scaler = scaler
    if scaler not in _scalers_announced and scaler.is_enabled() and (models := _alive(_models)):
        _scalers_announced.add(scaler)
        models[-1].log(f"found its {type(scaler).__name__}")


def follow(gradients: Gradients) -> None:
    global _has_news
    _models[:], _has_news = map(weakref.ref, [*_alive(_models), gradients]), True
    gradients.attach(None, _in_use)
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
    for optimizer in list(carried_state.loaded_for_models):
        _claim_loaded(optimizer)


def _attach(optimizer: Optimizer) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for gradients in _alive(_models):
        if gradients not in _alive(_attached[optimizer]) and any(p in gradients.names for p in parameters):
            _attached[optimizer] = [*map(weakref.ref, _alive(_attached[optimizer])), weakref.ref(gradients)]
            gradients.settled().attach(optimizer, None)
            gradients.log(f"found its {type(optimizer).__name__}")


def _add_state(optimizer: Optimizer, state: dict[str, Any]) -> None:
    _claim_loaded(optimizer)
    models = enumerate(_alive(_attached.get(optimizer, [])))
    own = {g.state_key(str(index)): Carrier(g, g.settled) for index, g in models if g.may_have_state}
    if own := carried_state.loaded_for_models.get(optimizer, {}) | own:
        state[MODELS_KEY] = {"version": MODELS_VERSION, **own}


def note_forward(model: torch.nn.Module) -> None:
    """Its first."""
    _in_forward_order[model] = {id(parameter) for parameter in model.parameters()}


def _index_in_version_1(optimizer: Optimizer, gradients: Gradients) -> int:
    trained, own = {id(p) for group in optimizer.param_groups for p in group["params"]}, set(map(id, gradients.names))
    models = list(dict.fromkeys(frozenset(ids) for ids in _in_forward_order.values() if ids & trained))
    return next((index for index, ids in enumerate(models) if ids & own), 0)


def _claim_loaded(optimizer: Optimizer) -> None:
    """A model that has yet to train finds its part later."""
    if not (loaded := carried_state.loaded_for_models.get(optimizer)):
        return
    if (version := loaded["version"]) not in (1, MODELS_VERSION):
        raise SetupError(
            f"psrt's part of the optimizer's state has version {version!r}; this psrt reads up to {MODELS_VERSION}"
        )
    for index, gradients in enumerate(_alive(_attached.get(optimizer, []))):
        index = _index_in_version_1(optimizer, gradients) if version == 1 else index
        if keys := [key for key in loaded if key.partition(" ")[0] == str(index)]:
            own = {key: loaded.pop(key) for key in keys}
            gradients.loaded = carried_state.unpacked(gradients, carried_state.own_among(gradients, own, str(index)))
    if len(loaded) == 1:
        del carried_state.loaded_for_models[optimizer]
