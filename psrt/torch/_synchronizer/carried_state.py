"""psrt's state inside a model's or an optimizer's `state_dict()`.

One rank may save or load alone, and most calls of `state_dict()` save nothing. So the state is collected only when the
dictionary is pickled or copied. An optimizer's is also collected if the dictionary still exists when the next step
begins, since another thread may be about to write it. A loaded state takes effect at the next step.
"""

import contextlib
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, cast

import torch

from psrt.errors import PsrtError
from psrt.torch._c10d import broadcasts
from psrt.torch._patches import module_state, optimizer_state
from psrt.torch._replica import codec_state
from psrt.torch._replica.loaded_state import warn_once
from psrt.torch._synchronizer import stored
from psrt.torch._synchronizer.synchronizer import Synchronizer

_uncollected: "weakref.WeakSet[Carrier]" = weakref.WeakSet()


class Carrier:
    """Pickled or copied, it is a dictionary: the model's state, or an empty one."""

    def __init__(
        self, owner: Synchronizer, follows_training: bool = False, is_for_all: bool = False, with_gathered: bool = True
    ) -> None:
        """A model's dictionary `follows_training`, as the weights in it do."""
        self.owner, self._follows_training, self._pid = owner, follows_training, os.getpid()
        self._with_gathered = with_gathered
        self.kept: Mapping[str, Any] | None = None
        self._for_children: tuple[int, Mapping[str, Any]] | None = None  # with the count of steps
        # A wrapped optimizer's pace is each rank's own, and is read now, as torch's part is.
        self.pace = owner.pacer.state_dict(is_for_all) if owner.pacer and not owner.table.is_model else None
        _uncollected.add(self)

    def collect(self) -> Mapping[str, Any]:
        owner, engine = self.owner, self.owner.table.engine
        if self.kept is not None and not broadcasts.is_copying():
            return self.kept
        if self._for_children and engine.is_forked and self._for_children[0] == engine.meter.steps:
            return self._for_children[1]
        with contextlib.nullcontext() if engine.is_forked else owner.lockstep.between_steps:
            if self.kept is not None and not broadcasts.is_copying():
                return self.kept
            pace = self.pace or (
                owner.pacer and not broadcasts.is_copying() and owner.pacer.state_dict(is_for_all=True)
            )
            return self.state_of(self._codecs(), pace)

    def state_of(self, codecs: Any, pace: Any) -> dict[str, Any]:
        parts = {key: part for key, part in (("codecs", codecs), ("pace", pace)) if part}
        return parts and {"version": stored.VERSION, "shard": self.owner.table.shard, **parts}

    def _codecs(self) -> Mapping[str, Any] | None:
        owner, table = self.owner, self.owner.table
        if owner.loaded or broadcasts.is_copying() or not table.may_have_state:
            return owner.loaded
        try:
            table = table if table.engine.is_forked or owner.lockstep.is_mid_step else owner.settle()
            return codec_state.save(table, with_gathered=self._with_gathered)
        except PsrtError as error:
            if table.choice.is_stateful:
                warn_once(f"{table.prefix}: this state_dict is saved without the codecs' state: {error}")
            return None

    def _may_be_saved_later(self) -> bool:
        """Scripts build a checkpoint on every rank, and collecting takes a copy of the model from each machine."""
        _uncollected.discard(self)
        threads = (thread for thread in threading.enumerate() if not thread.name.startswith(("psrt", "Main", "Dummy")))
        return self._pid == os.getpid() and (self.owner.table.group.position == 0 or not all(t.daemon for t in threads))

    def before_step(self) -> None:
        if not self._follows_training and self._may_be_saved_later():
            self.owner.lockstep.settle()
            self.kept = self.collect()

    def before_fork(self) -> None:
        if self._pid == os.getpid() and self._for_children is None and self.owner.table.group.position == 0:
            self._for_children = self.owner.table.engine.meter.steps, self.collect()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = self.collect()
        _uncollected.discard(self)
        return OrderedDict, (), None, None, iter(state.items())

    def __repr__(self) -> str:
        return f"<psrt's state of {self.owner.table.prefix}>"


def _before_step(owner: Synchronizer) -> None:
    for carrier in list(_uncollected):
        if carrier.owner is owner:
            carrier.before_step()


def _before_fork() -> None:
    for carrier in list(_uncollected):
        carrier.before_fork()


def unpacked(owner: Synchronizer, carried: Any) -> Mapping[str, Any]:
    """In the current format. Raises if it is damaged."""
    if isinstance(carried, Carrier):
        is_live = carried.owner is owner and carried.kept is None
        carried = carried.state_of(owner.loaded, carried.pace) if is_live else carried.collect()
    if (state := stored.of_model(carried or {})).get("codecs"):
        codec_state.check_whole(state["codecs"])
    return cast(Mapping[str, Any], state)


def own_among(owner: Synchronizer, by_shard: Mapping[str, Any] | None) -> Mapping[str, Any]:
    """What was saved for this rank's shard."""
    if by_shard and (owner.table.shard or stored.WHOLE) not in by_shard:
        owner.table.log("psrt's state in the checkpoint is unused, since the model was sharded in another way")
    return unpacked(owner, (by_shard or {}).get(owner.table.shard or stored.WHOLE))


def load(owner: Synchronizer, state: Mapping[str, Any], parameters: list[torch.Tensor] | None = None) -> None:
    """The codecs' part takes effect at the next step. The pace's indices are into `parameters`."""
    pacer, pace = owner.pacer, state.get("pace") or {}
    fits = pacer is not None and pace.get("pace") == type(pacer.pace).__name__
    if owner.model_steps:
        owner.model_steps.on_loaded(pace if fits else None)
    elif pacer:
        pacer.load_state_dict(pace, parameters or list(owner.table.names)) if fits else pacer.interrupt()
        owner.leave_run()
    is_of_another_choice = owner.local_steps and owner.local_steps.is_tuned and owner.table.choice.goal
    owner.loaded = None if is_of_another_choice else state.get("codecs") or None


def add_to_optimizers(state: dict[str, Any], owner: str, carrier: Carrier) -> None:
    states = state.setdefault(stored.KEY, {"version": stored.VERSION}).setdefault("states", {})
    states[owner] = {carrier.owner.table.shard or stored.WHOLE: carrier}


_models: "weakref.WeakKeyDictionary[torch.nn.Module, weakref.ref[Synchronizer]]" = weakref.WeakKeyDictionary()
# By module or optimizer: what was loaded before there was a synchronizer for it.
unclaimed: "weakref.WeakKeyDictionary[Any, dict[str, Any]]" = weakref.WeakKeyDictionary()


def _owner_of(module: torch.nn.Module) -> Synchronizer | None:
    owner = _models[module]() if module in _models else None
    return None if owner is None or owner.source.is_dropped() else owner


def _on_save(module: torch.nn.Module, state: Any, prefix: str) -> None:
    if owner := _owner_of(module):
        getattr(state, "_metadata", {}).get(prefix[:-1], {})[stored.KEY] = Carrier(owner, follows_training=True)


def _on_load(module: torch.nn.Module, metadata: Mapping[str, Any]) -> None:
    if stored.KEY in metadata and (owner := _owner_of(module)):
        load(owner, unpacked(owner, metadata[stored.KEY]))
    elif isinstance(metadata.get(stored.KEY), dict):  # and not a live model's, as when a copy is made for evaluation
        unclaimed[module] = metadata[stored.KEY]


def on_optimizer_loaded(optimizer: Any, state: Mapping[str, Any]) -> None:
    if not stored.KEYS.isdisjoint(state):
        unclaimed[optimizer] = stored.of_optimizer(state)


def carry(owner: Synchronizer) -> None:
    """A model's goes in its dictionary's metadata, so that the keys stay those of the bare model."""
    owner.before_steps = [_before_step]
    if (module := owner.source.module()) is not None:
        module_state.after_saving(_on_save)
        _models[module] = weakref.ref(owner)
        if module in unclaimed:
            load(owner, unpacked(owner, unclaimed.pop(module)))


def stop_carrying(module: torch.nn.Module) -> None:
    _models.pop(module, None)


# A script may load a checkpoint before it first calls psrt.
module_state.before_loading(_on_load)
optimizer_state.after_loading(torch.optim.Optimizer, on_optimizer_loaded)
os.register_at_fork(before=_before_fork)
