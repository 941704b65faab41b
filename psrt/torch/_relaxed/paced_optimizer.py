"""An optimizer that exchanges in `step()`, at a pace of the user's choosing."""

import contextlib
import itertools
import os
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch

from psrt.errors import PsrtError, SetupError
from psrt.planner.goal import is_auto
from psrt.planner.plan import PlannedPace, is_plan_path, load_plan
from psrt.torch import _compat
from psrt.torch._c10d.collectives import Group
from psrt.torch._codecs import carried_state
from psrt.torch._codecs.carried_state import PACE_KEY
from psrt.torch._codecs.choice import Choice, choose_for_gradients
from psrt.torch._codecs.control import steer
from psrt.torch._gradients.gradients import Gradients, owner_of
from psrt.torch._gradients.summary import log_summary
from psrt.torch._optim.averager import belongs_to_ddp, forget_dropped_ddp, stop_averaging
from psrt.torch._optim.wrapping import (
    NamedParameters,
    OptimizerType,
    Wrapper,
    check_plain,
    checked_passes,
    mix_in,
    names_by_parameter,
)
from psrt.torch._relaxed import welcome
from psrt.torch._relaxed.asynchronous import AsyncPacer
from psrt.torch._relaxed.first_k import FirstKPacer
from psrt.torch._relaxed.local_steps import LocalStepsPacer
from psrt.torch._relaxed.pacer import Pacer
from psrt.torch._relaxed.paces import Async, FirstK, LocalSteps, Pace, async_by_default
from psrt.torch._relaxed.stream_state import STREAM_VERSION
from psrt.torch._relaxed.tuning import TRIAL, AutoPacer, first_choice, local_steps_of
from psrt.torch._runtime import lifecycle, sessions
from psrt.torch._sharded.replicas import Shard

_STATE_VERSION = 1


class Paced(Wrapper):
    _pacer: Pacer[Any]
    _running: set["Paced"]  # the session's
    _unscales_in_step = False  # so a GradScaler unscales first, and skips an overflow on this rank alone
    backward_passes_per_step = 1
    _awaits_scaled_step = False

    @property
    def rounds(self) -> int:
        """How many of the job's updates these weights hold."""
        return self._pacer.rounds

    @property
    def job_steps(self) -> int:
        """How many steps the job has taken. With local steps, a slow or new rank's count jumps to the others'."""
        return self._pacer.job_steps

    def finish(self) -> None:
        """Every rank calls it after its last step, however many it took. It returns with identical replicas."""
        if self._pacer.engine.waitlisted:  # a newcomer has no run to finish
            return
        self._start()
        self._pacer.finish()
        self._running.discard(self)

    def skip_step(self) -> None:
        """In place of a `step()` that only this rank leaves out, so that all ranks exchange at the same point."""
        self._awaits_scaled_step = False
        self._start()
        self._pacer.skip()

    def _distributed_step(self, *args: Any, **kwargs: Any) -> Any:
        if _compat.is_priming_optimizer():
            return self._plain_step(*args, **kwargs)
        self._awaits_scaled_step = False
        self._start()
        return self._pacer.step(*args, **kwargs)

    def _before_overflow_check(self) -> None:
        self._awaits_scaled_step = True

    def _after_scaler_step(self) -> None:
        if self._awaits_scaled_step and isinstance(self._pacer, LocalStepsPacer):
            self.skip_step()

    def _start(self) -> None:
        if self._pacer.engine.waitlisted:
            raise PsrtError("a newcomer must enter the job before its first step: call elastic.State(...).sync()")
        gradients = self._pacer.gradients
        gradients.add(self._new_parameters(gradients))
        trained = [parameter for parameter in gradients.in_name_order() if parameter.requires_grad]
        if self not in self._running:
            _check_unclaimed(trained, self._pacer.pace)
            gradients.before_step()
            self._pacer.start(trained)
            self._generation = self._pacer.engine.generation
            self._running.add(self)
        elif self._generation != self._pacer.engine.generation:
            raise PsrtError("the ranks were numbered afresh between steps: call finish() on every rank before sync()")
        elif not set(trained) <= set(self._pacer.parameters):
            raise PsrtError("parameters were added or unfrozen between steps: call finish() on every rank first")

    def _enter_run(self, position: dict[str, Any]) -> None:
        """On a newcomer."""
        pacer, gradients = self._pacer, self._gradients
        gradients.add(self._new_parameters(gradients))
        trained = [parameter for parameter in gradients.in_name_order() if parameter.requires_grad]
        if objection := welcome.objection_to(pacer, trained, position):
            raise SetupError(f"this worker cannot enter the run: {objection}")
        welcome.take_position(cast(LocalStepsPacer, pacer), trained, position)
        self._generation, gradients.loaded = pacer.engine.generation, None
        self._running.add(self)

    @property
    def _has_free_rounds(self) -> bool:
        return isinstance(self._pacer, FirstKPacer | AsyncPacer)

    def _check_between_runs(self, what: str) -> None:
        if self in self._running and (self._has_free_rounds or getattr(self._pacer.pace, "quorum", None)):
            raise PsrtError(f"rounds go on between this rank's steps: call finish() on every rank before {what}")

    def _idle_gradients(self) -> Gradients:
        self._check_between_runs("using the codecs' state")
        if isinstance(self._pacer, LocalStepsPacer) and self in self._running:
            self._pacer.await_rounds()
        return self._pacer.gradients.settled()

    def _follow_codecs(self) -> None:
        if isinstance(self._pacer, LocalStepsPacer) and self in self._running:
            with self._pacer.at_work():
                self._pacer.prepare()

    def set_compression(self, compression: Any) -> None:
        choice = choose_for_gradients(compression)
        if choice.goal and isinstance(self._pacer, AutoPacer) and not self._pacer.is_replay:
            self._pacer.goal = choice.goal  # for its next choice
            return
        self._pacer.check_codecs(choice)
        super().set_compression(compression)
        if isinstance(self._pacer, AutoPacer):
            self._pacer.goal = None
        self._follow_codecs()

    def load_compression_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_compression_state_dict(state)
        self._follow_codecs()

    def save_plan(self, path: str | os.PathLike[str]) -> None:
        """With `pace="auto"` it holds the pace too, for `pace=path`. One rank may call it alone."""
        if isinstance(self._pacer, AutoPacer):
            return self._pacer.plan().save(path)
        super().save_plan(path)

    def attach(self, optimizer: torch.optim.Optimizer | None = None, scaler: Any = None) -> None:
        """Does nothing, since the loss scale never reaches the codecs."""

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._check_between_runs("adding parameters")
        self._plain_class.add_param_group(self, param_group)

    def _own_state(self) -> dict[str, Any]:
        own = {"version": _STATE_VERSION, "pace": type(self._pacer.pace).__name__, **self._pacer.state_dict()}
        return {**super()._own_state(), PACE_KEY: own}

    def _before_distributed_save(self) -> None:
        if isinstance(self._pacer, LocalStepsPacer) and self in self._running and not self._pacer.in_lockstep:
            self._gradients.log(
                "a distributed checkpoint keeps one copy of each weight, but between the rounds of local steps every "
                "worker has its own: call finish() on every rank first, or some of the last period's work is lost"
            )

    def _check_loadable(self, state: Mapping[str, Any]) -> None:
        self._check_between_runs("loading a state")
        if (own := state.get(PACE_KEY)) and own.get("version") not in (_STATE_VERSION, STREAM_VERSION):
            raise SetupError(
                f"the pace's state has version {own.get('version')!r}; this psrt reads 1 to {STREAM_VERSION}"
            )

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Also takes the state of a plain optimizer, or of one with another pace."""
        self._check_loadable(state_dict)
        super().load_state_dict(state_dict)

    def _load_own_state(self, state: Mapping[str, Any]) -> None:
        self._check_loadable(state)
        self._gradients.add(self._new_parameters(self._gradients))
        if (own := state.get(PACE_KEY, {})).get("pace") == type(self._pacer.pace).__name__:
            listed = self._saved_order(state) or [list(self._gradients.names)]
            self._pacer.load_state_dict(own, list(dict.fromkeys(itertools.chain(*listed))))
        elif isinstance(self._pacer, LocalStepsPacer) and self in self._running:
            self._pacer.await_rounds()
            self._pacer.stop()
        super()._load_own_state(state)
        if isinstance(self._pacer, AutoPacer) and self._pacer.goal:
            self._gradients.loaded = None  # it is of an earlier choice
        self._running.discard(self)

    # Gradients stay this rank's own until step(), so these have nothing to do.

    def set_backward_passes_per_step(self, passes: int) -> None:
        self.backward_passes_per_step = checked_passes(passes)

    def synchronize(self) -> None:
        pass

    def skip_synchronize(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


def _check_unclaimed(parameters: list[torch.Tensor], pace: Pace) -> None:
    forget_dropped_ddp(parameters)
    for owner in filter(None, map(owner_of, filter(belongs_to_ddp, parameters))):
        if owner.shard or not owner.group.ranks or not isinstance(pace, LocalSteps):
            raise SetupError(
                f"{'register_hook' if owner.shard else 'DistributedDataParallel'} averages gradients in lockstep: "
                "with a pace, use the bare model. LocalSteps also takes DDP or FSDP on the ranks of one machine"
            )


def _read_pace(pace: Any, compression: Any) -> tuple[Pace | PlannedPace | None, Any]:
    """None is auto. A plan brings its codecs, unless others are given."""
    if isinstance(pace, Pace):
        return pace, compression
    if isinstance(pace, str) and pace.strip().lower() == "auto":
        return None, compression
    if isinstance(pace, os.PathLike) or (isinstance(pace, str) and is_plan_path(pace)):
        if (planned := load_plan(os.fspath(pace).strip()).pace) is None:
            raise SetupError(f'the plan {os.fspath(pace)} holds no pace: save it from an optimizer with pace="auto"')
        is_chosen = compression is None or (isinstance(compression, str) and is_auto(compression))
        return planned, pace if is_chosen else compression
    raise TypeError(
        f'pace must be FirstK(k), Async(), LocalSteps(steps), "auto" or the path of a plan, but it is {pace!r}'
    )


def _new_pacer(pace: Pace | PlannedPace | None, choice: Choice, paced: Paced, gradients: Gradients) -> Pacer[Any]:
    engine = gradients.group.engine
    arguments = paced, gradients, lambda *args, **kwargs: paced._plain_step(*args, **kwargs)
    if isinstance(pace, LocalSteps):
        return LocalStepsPacer(pace, *arguments)
    if isinstance(pace, FirstK | Async):
        is_alone = engine.size == 1 and not engine.config.uses_servers
        kind: Any = Pacer if is_alone else FirstKPacer if isinstance(pace, FirstK) else AsyncPacer
        return cast(Pacer[Any], kind(pace, *arguments))
    pacer = AutoPacer(local_steps_of(pace or TRIAL), *arguments)
    pacer.planned, pacer.is_replay, pacer.goal = pace or TRIAL, pace is not None, choice.goal
    return pacer


def keep_pace(
    given: Any,
    optimizer: OptimizerType,
    named_parameters: NamedParameters | None,
    compression: Any,
    passes: int,
    find_shard: Callable[[dict[torch.Tensor, str]], Shard | None],
) -> OptimizerType:
    pace, compression = _read_pace(given, compression)
    check_plain(optimizer)
    names, passes = names_by_parameter(named_parameters), checked_passes(passes)
    choice = choose_for_gradients(compression)
    parameters = list(dict.fromkeys(p for group in optimizer.param_groups for p in group["params"]))
    if isinstance(pace, FirstK | Async) and any(map(_compat.is_dtensor, parameters)):
        raise SetupError(f"{type(pace).__name__} needs the whole model on every rank: shards take LocalSteps")
    lifecycle.init()
    session = sessions.current()
    _check_unclaimed(parameters, pace if isinstance(pace, Pace) else LocalSteps(1))
    shard = find_shard(names)
    if shard and len(shard.holders.members) != session.engine.size:
        raise SetupError("a pace needs every rank to hold a part of the same model, so it takes no pipeline stages")
    first = first_choice(choice.goal, parameters) if choice.goal and pace is None else choice
    group = shard.replicas if shard else Group.everyone(session.engine)
    gradients = Gradients(group, "optimizer", first, in_lockstep=False, shard=shard)
    gradients.may_have_state |= bool(choice.goal)
    gradients.add((names.get(p, f"parameter {index}"), p) for index, p in enumerate(parameters))
    paced = cast(Paced, optimizer)
    pacer = _new_pacer(pace, choice, paced, gradients)
    mix_in(Paced, optimizer)
    paced._pacer, paced._parameter_names, paced.backward_passes_per_step = pacer, names, passes
    paced._gradients, paced._running = gradients, session.running_paces
    session.paces[gradients.prefix] = paced
    gradients.claim(parameter for parameter in parameters if not belongs_to_ddp(parameter))
    for parameter in parameters:
        stop_averaging(parameter)
    steer(gradients)
    if first is choice:
        log_summary(gradients)
    if isinstance(pacer, LocalStepsPacer):
        _compat.report_scaler_steps()
        pacer.warn_of_settings()
    paced._load_own_state(carried_state.loaded_before_wrapping(optimizer))
    if async_by_default() and not isinstance(pace, Async):
        gradients.log("BYTEPS_ENABLE_ASYNC is unused, since the script passes pace= itself")
    return optimizer
