"""Making a synchronizer, and the methods by which a wrapper's user steers it."""

import dataclasses
import math
import os
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import torch

from psrt.compression.codec import RESIDUAL
from psrt.errors import SetupError
from psrt.planner.plan import Plan, PlannedPace
from psrt.planner.profile import Profile
from psrt.planner.setting import AutoPace
from psrt.sync.policy import Async, FirstK, Pace
from psrt.torch import _compat
from psrt.torch._c10d.shares import own_elements
from psrt.torch._lockstep.exchange import Source
from psrt.torch._paces.asynchronous import AsyncPacer
from psrt.torch._paces.first_k import FirstKPacer
from psrt.torch._paces.local_state import SavedLocalSteps
from psrt.torch._paces.local_steps import TRIAL
from psrt.torch._paces.pacer import Pacer
from psrt.torch._replica import codec_state
from psrt.torch._replica.choice import Choice, choose_for_gradients, rules_by_name
from psrt.torch._replica.table import Table
from psrt.torch._synchronizer import carried_state, distributed_checkpoints
from psrt.torch._synchronizer.summary import log_summary
from psrt.torch._synchronizer.synchronizer import Synchronizer, belongs_to_model
from psrt.torch._tuning.auto import Auto


def _spans_machines(table: Table) -> bool:
    is_elastic = bool(table.engine.config.min_workers)
    return table.crosses_servers and (len(table.engine.topology.machines_of(table.group.ranks)) > 1 or is_elastic)


def _pacer_for(pace: Pace | Plan | AutoPace, table: Table) -> Pacer[Any]:
    if isinstance(pace, FirstK | Async):
        is_alone = table.engine.size == 1 and not table.engine.config.uses_servers
        kind: Any = Pacer if is_alone else FirstKPacer if isinstance(pace, FirstK) else AsyncPacer
        return cast(Pacer[Any], kind(pace, table))
    if isinstance(pace, AutoPace):
        if _spans_machines(table):
            return SavedLocalSteps(TRIAL, table, is_tuned=True)
        table.announce("auto chose lockstep, since the job is on one machine")
        return SavedLocalSteps(PlannedPace(1, lockstep=True), table)
    return SavedLocalSteps(cast(PlannedPace, pace.pace) if isinstance(pace, Plan) else pace, table)


def synchronizer_for(table: Table, source: Source, choice: Choice, pace: Pace | Plan | AutoPace | None) -> Synchronizer:
    """Claim its parameters, and then `steer` it."""
    if pace and table.is_model and not _spans_machines(table):
        table.announce("the job is on one machine, so its ranks stay in lockstep")
        pace = None
    if isinstance(pace, Plan) and (choice.goal or (choice.is_exact and not choice.explicit)):
        choice = Choice(rules_by_name(pace.codecs), replay=(pace, "the plan"), min_bytes=pace.min_compress_bytes)
    synchronizer = Synchronizer(table, source, _pacer_for(pace, table) if pace else None)
    table.use(_fitted(synchronizer, choice))
    table.may_have_state |= bool(pace) and table.is_model
    if synchronizer.pacer:
        synchronizer.pacer.prepare()
    return synchronizer


def _fitted(owner: Synchronizer, choice: Choice) -> Choice:
    """Raises if it does not fit the model or the pace."""
    table, named = owner.table, owner.table.named()
    if table.is_fully_sharded and (objection := choice.objection_to_full_sharding()):
        raise SetupError(f"this model is sharded over all ranks, and {objection}: use rotate, quant or bf16")
    if choice.replay:
        (plan, path), former = choice.replay, table.former_names()
        tensors = tuple(dataclasses.replace(each, name=former.get(each.name, each.name)) for each in plan.tensors)
        plan = dataclasses.replace(plan, tensors=tensors)
        choice = choice._replace(rules=rules_by_name(plan.codecs))
        if owned := {name: p for name, p in named.items() if table.is_model or not belongs_to_model(p)}:
            trained = {
                name: p.numel() for name, p in owned.items() if p.requires_grad and name not in owner.source.ignored
            }
            plan.check_fits(trained, {name: p.numel() for name, p in named.items()}, path)
    if owner.pacer:
        choice = choice.strongest() if choice.goal and not owner.in_lockstep else choice
        owner.pacer.check_codecs(choice)
    return choice.fitted_to(named.items())


def steer(owner: Synchronizer) -> Synchronizer:
    """Starts `auto`, and makes checkpoints carry the state."""
    table, pacer, goal = owner.table, owner.local_steps, owner.table.choice.goal
    is_tuned = pacer.is_tuned if pacer else bool(goal) and _spans_machines(table)
    owner.auto = Auto(owner.lockstep, pacer) if is_tuned else None
    if owner.source.stock:
        owner.source.stock.is_chosen = bool(goal) and not (is_tuned or pacer)
    table.engine.observer.on_compression(table.choice.setting, bool(goal))
    if table.may_have_state or not table.is_model:
        distributed_checkpoints.install()
        carried_state.carry(owner)
    return owner


class CompressionControl:
    """Call these between steps."""

    _synchronizer: Synchronizer

    def attach(self, optimizer: torch.optim.Optimizer | None = None, scaler: Any = None) -> None:
        """Lets codecs correct their residuals when the loss scale changes, and see the optimizer's momentum."""
        if scaler is None and hasattr(optimizer, "get_scale"):
            optimizer, scaler = None, optimizer
        if self._synchronizer.pacer is None:  # or no loss scale reaches a residual
            self._synchronizer.settle()
            self._synchronizer.lockstep.attach(optimizer, scaler)

    def set_compression(self, compression: Any) -> None:
        """Every rank calls it at the same step. What the old codecs still owe goes out with the next step."""
        owner = self._synchronizer
        owner.settle()
        owner.lockstep.switch(owner.lockstep.vetted(_fitted(owner, choose_for_gradients(compression))))
        if owner.pacer:
            owner.pacer.prepare()
        log_summary(steer(owner))

    def _profile(self) -> Profile:
        if (auto := self._synchronizer.auto) is None or not self._synchronizer.in_lockstep:
            raise SetupError(
                'there is no profile: it takes compression="auto" in lockstep, with replicas on several machines'
            )
        if auto.profile is None:
            raise SetupError("auto has not planned yet: it measures the first 7 steps")
        return auto.profile

    def save_plan(self, path: str | os.PathLike[str]) -> None:
        """Writes each tensor's present codec, and any pace that auto chose. One rank may call it alone."""
        owner, pacer = self._synchronizer, self._synchronizer.local_steps
        if pacer and pacer.is_tuned and pacer.planned is TRIAL:
            raise SetupError("auto has not chosen a pace yet: it measures the first 4 steps")
        is_planned = owner.auto and owner.in_lockstep and (owner.auto.plan or not pacer)
        least = self._profile().min_compress_bytes if is_planned else owner.table.min_bytes
        owner.table.plan(pace=pacer and pacer.planned, min_compress_bytes=least).save(path)

    def save_profile(self, path: str | os.PathLike[str]) -> None:
        """Writes what `auto` measured, for `psrt plan`. One rank may call it alone."""
        self._profile().save(path)

    def compression_state_dict(self) -> dict[str, Any]:
        """The codec state of all workers and servers. One rank may call it alone."""
        table = self._synchronizer.settle()
        return dict(self._synchronizer.loaded or codec_state.save(table))

    def load_compression_state_dict(self, state: Mapping[str, Any]) -> None:
        """Every rank calls it with the same state. One that is damaged or does not fit changes nothing."""
        owner = self._synchronizer
        owner.settle()
        owner.load_codecs(state)
        owner.loaded = None
        if owner.pacer:
            owner.pacer.prepare()

    def residual_ratios(self) -> dict[str, float]:
        """After backward: each residual's norm over its gradient's, on this rank's share. It should level off."""
        table, ratios = self._synchronizer.settle(), {}
        for name, parameter in table.named().items():
            residual = table.snapshot(parameter).arrays.get(RESIDUAL)
            if residual is not None and parameter.grad is not None:
                share = residual[own_elements(table.group, table.tensor(parameter), table.engine.rank)]
                if len(share):
                    owed = math.sqrt(np.einsum("i,i", share, share, dtype=np.float64) * len(residual) / len(share))
                    ratios[name] = float(owed / _compat.local_part(parameter.grad).double().norm()) if owed else 0.0
        return ratios


class PaceControl(CompressionControl):
    @property
    def rounds(self) -> int:
        """How many of the job's updates these weights hold. Without a pace it is 0."""
        return pacer.rounds if (pacer := self._synchronizer.pacer) else 0

    @property
    def job_steps(self) -> int:
        """How many steps the job has taken under its pace. A slow or new rank's count jumps to the others'."""
        return pacer.job_steps if (pacer := self._synchronizer.pacer) else 0

    def finish(self) -> None:
        """Every rank calls it after its last step, however many it took. It returns with all their work merged."""
        owner = self._synchronizer
        owner.model_steps.finish() if owner.model_steps else owner.finish()


class HookControl(PaceControl):
    """What `register_hook` returns."""

    def __init__(self, synchronizer: Synchronizer) -> None:
        self._synchronizer = synchronizer
