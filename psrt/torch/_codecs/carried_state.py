"""Codec state inside a model's or an optimizer's `state_dict()`.

One rank may save or load alone, and most calls of `state_dict()` save nothing. So the state is collected only when the
dictionary is pickled or copied, and a loaded one takes effect at the next step, if all ranks have it by then.
"""

import functools
import os
import threading
import weakref
import zlib
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch

from psrt.errors import PsrtError, SetupError
from psrt.log import logger
from psrt.torch import _compat
from psrt.torch._c10d import broadcasts
from psrt.torch._codecs import saved_state
from psrt.torch._gradients.gradients import Gradients

KEY, PACE_KEY = "psrt", "psrt_pace"
MODELS_KEY, MODELS_VERSION = (
    "psrt_models",
    1,
)  # in a plain optimizer's dictionary: the state of the models that it trains


def _this_thread() -> tuple[int, int]:
    return os.getpid(), threading.get_ident()


class Carrier:
    """Pickled or copied, it is a dictionary: the compression state, or an empty one."""

    def __init__(self, gradients: Gradients, idle: Callable[[], Gradients]) -> None:
        self.gradients, self._idle, self._thread = gradients, idle, _this_thread()

    def collect(self) -> Mapping[str, Any]:
        gradients = self.gradients
        if gradients.loaded or broadcasts.is_copying() or not gradients.may_have_state:
            return gradients.loaded or {}
        try:
            if self._thread != _this_thread():
                raise PsrtError("another thread or process saves it: hand that a copy.deepcopy() of the state_dict")
            return saved_state.save(self._idle())
        except PsrtError as error:
            if any(gradients.codec_of(parameter).stateful for parameter in gradients.names):
                _warn_once(f"{gradients.prefix}: this state_dict is saved without the codecs' state: {error}")
            return {}

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.collect().items())

    def __repr__(self) -> str:
        return f"<the compression state of {self.gradients.prefix}>"


@functools.cache
def _warn_once(line: str) -> None:
    logger.warning("%s", line)


def unpacked(gradients: Gradients, carried: Any) -> Mapping[str, Any] | None:
    """For `gradients.loaded`. Raises if it is damaged."""
    if isinstance(carried, Carrier):
        carried = gradients.loaded if carried.gradients is gradients else carried.collect()
    if carried:
        saved_state.saved_codecs(carried)
    return carried or None


def own_among(gradients: Gradients, saved: Mapping[str, Any], key: str) -> Any:
    """What was saved under `key` for this rank's shard."""
    if (own := saved.get(gradients.state_key(key))) is None and any(str(other).startswith(key) for other in saved):
        gradients.log("the codecs' state in the checkpoint is unused, since the model was sharded in another way")
    return own


def _mark(state: Mapping[str, Any]) -> int:
    facts = sorted((name, e["codec"], e["step"], list(e["sent_as"])) for name, e in state["tensors"].items())
    return 1 + zlib.crc32(ascii(facts).encode())


def take_loaded(gradients: Gradients) -> None:
    """Every rank calls it, but only those that have loaded a state wait."""
    state, gradients.loaded, group = gradients.loaded, None, gradients.group
    if gradients.may_have_state:
        mark = _mark(state) if state else 0
        marks = group.vote(f"{gradients.prefix}/(loaded state)", [mark], "sum")
        if state and marks.wait() != [mark * len(group.members)]:
            return _warn_once(
                f"{gradients.prefix}: the codecs' state that rank {group.engine.rank} loaded is unused, since the "
                "other ranks have not loaded the same checkpoint"
            )
    if state:
        try:
            saved_state.restore(gradients.settled(), state)
        except SetupError as error:
            gradients.log(f"the codecs' state in the loaded state_dict is unused: {error}")


_models: "weakref.WeakKeyDictionary[torch.nn.Module, weakref.ref[Gradients]]" = weakref.WeakKeyDictionary()
_unclaimed: "weakref.WeakKeyDictionary[Any, dict[str, Any]]" = weakref.WeakKeyDictionary()  # by module or optimizer
loaded_for_models: "weakref.WeakKeyDictionary[Any, dict[str, Any]]" = weakref.WeakKeyDictionary()  # by optimizer


def _gradients_of(module: torch.nn.Module) -> Gradients | None:
    gradients = _models[module]() if module in _models else None
    return None if gradients is None or gradients.is_dropped() else gradients


def _on_save(module: torch.nn.Module, metadata: dict[str, Any]) -> None:
    if _models and (gradients := _gradients_of(module)):
        metadata[KEY] = Carrier(gradients, gradients.settled)


def _on_load(owner: Any, loaded: Mapping[str, Any]) -> None:
    if loaded.get(MODELS_KEY):
        loaded_for_models[owner] = dict(loaded[MODELS_KEY])
    if not (own := {key: loaded[key] for key in (KEY, PACE_KEY) if key in loaded}):
        return
    if gradients := _gradients_of(owner):
        gradients.loaded = unpacked(gradients, own[KEY])
    elif not isinstance(own.get(KEY), Carrier):  # as when a model's weights are copied to another for evaluation
        _unclaimed[owner] = own


def loaded_before_wrapping(owner: Any) -> dict[str, Any]:
    return _unclaimed.pop(owner, {})


def carry_in(module: torch.nn.Module, gradients: Gradients) -> None:
    """In the dictionary's metadata, so that its keys stay those of the bare model."""
    _models[module] = weakref.ref(gradients)
    if own := loaded_before_wrapping(module):
        gradients.loaded = unpacked(gradients, own[KEY])


def stop_carrying(module: torch.nn.Module) -> None:
    _models.pop(module, None)


_compat.watch_state_dicts(_on_save, _on_load)
