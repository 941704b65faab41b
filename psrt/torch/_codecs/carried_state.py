"""Codec state inside a model's or an optimizer's `state_dict()`.

One rank may save or load alone, and most calls of `state_dict()` save nothing. So the state is collected only when the
dictionary is pickled or copied. An optimizer's is also collected if the dictionary still exists when the next step
begins, since another thread may be about to write it. A loaded state takes effect at the next step.
"""

import functools
import os
import threading
import weakref
import zlib
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch

from psrt.errors import PsrtError, SetupError
from psrt.log import logger
from psrt.torch import _compat
from psrt.torch._c10d import broadcasts
from psrt.torch._codecs import saved_state
from psrt.torch._gradients.digests import ballot, disputed
from psrt.torch._gradients.gradients import Gradients

KEY, PACE_KEY = "psrt", "psrt_pace"
MODELS_KEY = "psrt_models"  # in a plain optimizer's dictionary: the state of the models that it trains
MODELS_VERSION = 2  # numbers them by their first backward pass, where version 1 went by their first forward pass

_uncollected: "weakref.WeakSet[Carrier]" = weakref.WeakSet()


class Carrier:
    """Pickled or copied, it is a dictionary: the compression state, or an empty one."""

    def __init__(self, gradients: Gradients, idle: Callable[[], Gradients], follows_training: bool = False) -> None:
        """A model's dictionary `follows_training`, as the weights in it do."""
        self.gradients, self._idle, self.follows_training, self._pid = gradients, idle, follows_training, os.getpid()
        self.kept: Mapping[str, Any] | None = None
        self._for_children: tuple[int, Mapping[str, Any]] | None = None  # with the count of steps
        _uncollected.add(self)

    def collect(self) -> Mapping[str, Any]:
        gradients = self.gradients
        if self.kept is not None and not broadcasts.is_copying():
            return self.kept
        if gradients.loaded or broadcasts.is_copying() or not gradients.may_have_state:
            return gradients.loaded or {}
        if (
            self._for_children
            and self._pid != os.getpid()
            and self._for_children[0] == gradients.group.engine.meter.steps
        ):
            return self._for_children[1]
        try:
            if gradients.group.engine.is_forked:
                return saved_state.save(gradients)
            with gradients.between_steps:
                if self.kept is not None:
                    return self.kept
                return saved_state.save(gradients if gradients.is_mid_step else self._idle())
        except PsrtError as error:
            if any(gradients.codec_of(parameter).stateful for parameter in gradients.names):
                _warn_once(f"{gradients.prefix}: this state_dict is saved without the codecs' state: {error}")
            return {}

    def _may_be_saved_later(self) -> bool:
        """Scripts build a checkpoint on every rank, and collecting takes a copy of the model from each machine."""
        _uncollected.discard(self)
        threads = (thread for thread in threading.enumerate() if not thread.name.startswith(("psrt", "Main", "Dummy")))
        return self._pid == os.getpid() and (self.gradients.group.position == 0 or not all(t.daemon for t in threads))

    def before_step(self) -> None:
        if not self.follows_training and self._may_be_saved_later():
            self.gradients.settled()
            self.kept = self.collect()

    def before_fork(self) -> None:
        if self._pid == os.getpid() and self._for_children is None and self.gradients.group.position == 0:
            self._for_children = self.gradients.group.engine.meter.steps, self.collect()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = self.collect()
        _uncollected.discard(self)
        return OrderedDict, (), None, None, iter(state.items())

    def __repr__(self) -> str:
        return f"<the compression state of {self.gradients.prefix}>"


@functools.cache
def _warn_once(line: str) -> None:
    logger.warning("%s", line)


def unpacked(gradients: Gradients, carried: Any) -> Mapping[str, Any] | None:
    """For `gradients.loaded`. Raises if it is damaged."""
    if isinstance(carried, Carrier):
        carried = gradients.loaded if carried.gradients is gradients and carried.kept is None else carried.collect()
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


def before_step(gradients: Gradients) -> None:
    for carrier in list(_uncollected):
        if carrier.gradients is gradients:
            carrier.before_step()
    _take_loaded(gradients)


def _before_fork() -> None:
    for carrier in list(_uncollected):
        carrier.before_fork()


def _is_of_this_step(gradients: Gradients, state: Mapping[str, Any]) -> bool:
    """As when one rank broadcasts its live dictionary, which leaves it nothing to load itself."""
    steps = {gradients.own_name(p): gradients.kept_steps[name] for p, name in gradients.names.items()}
    return steps == {name: entry["step"] for name, entry in state["tensors"].items()}


def _agreed(gradients: Gradients, state: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """Only ranks that have a state wait for the others, except in a model's first step: one may load for all."""
    group, mark, name = gradients.group, _mark(state) if state else 0, f"{gradients.prefix}/(loaded state)"
    if gradients.kind == "model" and not (gradients.has_stepped or group.engine.config.min_workers):
        holder, *marks = group.vote(
            f"{name} at the start", [bool(state) * (1 + group.engine.rank), *ballot([mark])]
        ).wait()
        if holder and disputed(marks)[0]:
            return cast(Mapping[str, Any], broadcasts.copy_object(lambda: state, group, holder - 1, name))
        return state
    sums = group.vote(name, [mark], "sum")
    if state and sums.wait() != [mark * len(group.members)]:
        if not _is_of_this_step(gradients, state):
            _warn_once(
                f"{gradients.prefix}: the codecs' state that rank {group.engine.rank} loaded is unused, since the "
                "other ranks have not loaded the same checkpoint"
            )
        return None
    return state


def _take_loaded(gradients: Gradients) -> None:
    state, gradients.loaded = gradients.loaded, None
    if gradients.may_have_state:
        state = _agreed(gradients, state)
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
        metadata[KEY] = Carrier(gradients, gradients.settled, follows_training=True)


def note_loaded_models(optimizer: Any, loaded: Mapping[str, Any]) -> None:
    if loaded.get(MODELS_KEY):
        loaded_for_models[optimizer] = dict(loaded[MODELS_KEY])


def _on_load(owner: Any, loaded: Mapping[str, Any]) -> None:
    note_loaded_models(owner, loaded)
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
os.register_at_fork(before=_before_fork)
