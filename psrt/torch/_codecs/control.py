"""The methods by which a wrapper's user steers its compression."""

import functools
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from psrt.compression.codec import RESIDUAL
from psrt.compression.rules import parse_rules
from psrt.errors import SetupError
from psrt.planner.plan import Plan, PlannedTensor
from psrt.planner.profile import Profile
from psrt.torch import _compat
from psrt.torch._auto.replanning import Auto
from psrt.torch._codecs import carried_state, distributed_checkpoints, saved_state
from psrt.torch._codecs.choice import Choice, choose_for_gradients
from psrt.torch._codecs.residuals import hand_over, take_from_servers
from psrt.torch._codecs.shares import own_elements
from psrt.torch._gradients.gradients import Gradients, owner_of
from psrt.torch._gradients.summary import log_summary


def switch(gradients: Gradients, choice: Choice) -> None:
    gradients.settled()
    before = {parameter: gradients.tensor(parameter) for parameter in gradients.names}
    gradients.use(choice)
    changed = {p: old for p, old in before.items() if gradients.tensor(p).codec != old.codec}
    gradients.lineages.update(changed.keys())
    gradients.codec_check.forget(old.name for old in changed.values())
    hand_over(gradients, changed)


def _check_fit(gradients: Gradients, choice: Choice) -> None:
    owned = [parameter for parameter in gradients.names if owner_of(parameter) is gradients]
    if choice.replay and owned:
        plan, path = choice.replay
        trained = {gradients.own_name(p): p.numel() for p in owned if p.requires_grad}
        plan.check_fits(trained, {gradients.own_name(p): p.numel() for p in gradients.names}, path)


def _planned(gradients: Gradients) -> Profile:
    if not isinstance(gradients.auto, Auto):
        raise SetupError('there is no profile: it takes compression="auto", in a job of several machines')
    if gradients.auto.profile is None:
        raise SetupError("auto has not planned yet: it measures the first 7 steps")
    return gradients.auto.profile


def _before_step(gradients: Gradients) -> None:
    carried_state.before_step(gradients)
    if gradients.stock and gradients.stock.is_chosen and gradients.choice.rules.text != "none":
        # A checkpoint has brought its plan. Only an exact step pays all of its residuals.
        switch(gradients, gradients.choice._replace(rules=parse_rules("none")))


def steer(gradients: Gradients) -> Gradients:
    """Checks a plan or starts `auto`, and makes checkpoints carry the state, once the parameters are known."""
    goal, engine = gradients.choice.goal, gradients.group.engine
    _check_fit(gradients, gradients.choice)
    crosses_machines = len(engine.topology.machines_of(gradients.group.ranks)) > 1 or engine.config.min_workers
    gradients.auto = Auto(gradients, goal, switch) if goal and gradients.crosses_servers and crosses_machines else None
    if gradients.stock:
        gradients.stock.is_chosen = bool(goal) and gradients.auto is None
    engine.observer.on_compression(gradients.choice.setting, bool(goal))
    gradients.before_step = functools.partial(_before_step, gradients)
    gradients.before_suspending = functools.partial(take_from_servers, gradients)
    if gradients.may_have_state or gradients.kind == "optimizer":
        distributed_checkpoints.install()
        if (module := gradients.module()) is not None:
            carried_state.carry_in(module, gradients)
    return gradients


class CompressionControl:
    """Call these between steps."""

    def _idle_gradients(self) -> Gradients:
        raise NotImplementedError

    def attach(self, optimizer: torch.optim.Optimizer | None = None, scaler: Any = None) -> None:
        """Lets codecs correct their residuals when the loss scale changes, and see the optimizer's momentum."""
        if scaler is None and hasattr(optimizer, "get_scale"):
            optimizer, scaler = None, optimizer
        self._idle_gradients().attach(optimizer, scaler)

    def set_compression(self, compression: Any) -> None:
        """Every rank calls it at the same step. What the old codecs still owe goes out with the next step."""
        gradients = self._idle_gradients()
        choice = choose_for_gradients(compression)
        _check_fit(gradients, choice)
        switch(gradients, gradients.vetted(choice))
        log_summary(steer(gradients))

    def save_plan(self, path: str | os.PathLike[str]) -> None:
        """Writes each tensor's present codec, for `compression=path`. One rank may call it alone."""
        gradients = self._idle_gradients()
        least = _planned(gradients).min_compress_bytes if gradients.auto else gradients.min_bytes
        tensors = (PlannedTensor(gradients.own_name(p), p.numel(), gradients.codec_of(p).spec) for p in gradients.names)
        Plan(tuple(tensors), min_compress_bytes=least).save(path)

    def save_profile(self, path: str | os.PathLike[str]) -> None:
        """Writes what `auto` measured, for `psrt plan`. One rank may call it alone."""
        _planned(self._idle_gradients()).save(path)

    def compression_state_dict(self) -> dict[str, Any]:
        """The codec state of all workers and servers. One rank may call it alone."""
        gradients = self._idle_gradients()
        return dict(gradients.loaded or saved_state.save(gradients))

    def load_compression_state_dict(self, state: Mapping[str, Any]) -> None:
        """Every rank calls it with the same state. One that is damaged or does not fit changes nothing."""
        gradients = self._idle_gradients()
        saved_state.restore(gradients, state)
        gradients.loaded = None

    def residual_ratios(self) -> dict[str, float]:
        """After backward: each residual's norm over its gradient's, on this rank's share. It should level off."""
        gradients, ratios = self._idle_gradients(), {}
        for parameter in gradients.names:
            residual = gradients.snapshot(parameter).arrays.get(RESIDUAL)
            if residual is not None and parameter.grad is not None:
                share = residual[
                    own_elements(gradients.group, gradients.tensor(parameter), gradients.group.engine.rank)
                ]
                if len(share):
                    owed = math.sqrt(np.einsum("i,i", share, share, dtype=np.float64) * len(residual) / len(share))
                    ratios[gradients.own_name(parameter)] = (
                        float(owed / _compat.local_part(parameter.grad).double().norm()) if owed else 0.0
                    )
        return ratios


class HookControl(CompressionControl):
    """What `register_hook` returns."""

    def __init__(self, gradients: Gradients) -> None:
        self._gradients = gradients

    def _idle_gradients(self) -> Gradients:
        return self._gradients.settled()
