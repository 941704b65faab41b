"""An optimizer that exchanges in `step()`, at a pace of the user's choosing."""

import contextlib
import itertools
from collections.abc import Mapping
from typing import Any, cast

import torch

from psrt.errors import PsrtError, SetupError
from psrt.torch import _compat
from psrt.torch._c10d.collectives import Group
from psrt.torch._codecs import carried_state
from psrt.torch._codecs.carried_state import PACE_KEY
from psrt.torch._codecs.choice import choose_for_gradients
from psrt.torch._codecs.control import steer
from psrt.torch._gradients.gradients import Gradients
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
from psrt.torch._relaxed.asynchronous import AsyncPacer
from psrt.torch._relaxed.first_k import FirstKPacer
from psrt.torch._relaxed.local_steps import LocalStepsPacer
from psrt.torch._relaxed.pacer import Pacer
from psrt.torch._relaxed.paces import Async, FirstK, LocalSteps, Pace, async_by_default
from psrt.torch._runtime import lifecycle, sessions

_STATE_VERSION = 1


class Paced(Wrapper):
    _pacer: Pacer[Any]
    _running: set["Paced"]  # the session's
    _unscales_in_step = False  # so a GradScaler unscales first, and skips an overflow on this rank alone
    backward_passes_per_step = 1

    @property
    def rounds(self) -> int:
        """How many of the job's updates these weights hold."""
        return self._pacer.rounds

    def finish(self) -> None:
        """Every rank calls it after its last step, however many it took. It returns with identical replicas."""
        if self._pacer.engine.waitlisted:  # a newcomer has no run to finish
            return
        self._start()
        self._pacer.finish()
        self._running.discard(self)

    def _distributed_step(self, *args: Any, **kwargs: Any) -> Any:
        if _compat.is_priming_optimizer():
            return self._plain_step(*args, **kwargs)
        self._start()
        return self._pacer.step(*args, **kwargs)

    def _start(self) -> None:
        if self._pacer.engine.waitlisted:
            raise PsrtError("a newcomer must enter the job before its first step: call elastic.State(...).sync()")
        gradients = self._pacer.gradients
        gradients.add(self._new_parameters(gradients))
        trained = [parameter for parameter in gradients.in_name_order() if parameter.requires_grad]
        if self not in self._running:
            _check_unclaimed(trained)
            gradients.before_step()
            self._pacer.start(trained)
            self._generation = self._pacer.engine.generation
            self._running.add(self)
        elif self._generation != self._pacer.engine.generation:
            raise PsrtError("the ranks were numbered afresh between steps: call finish() on every rank before sync()")
        elif not set(trained) <= set(self._pacer.parameters):
            raise PsrtError("parameters were added or unfrozen between steps: call finish() on every rank first")

    @property
    def _has_free_rounds(self) -> bool:
        return isinstance(self._pacer, FirstKPacer | AsyncPacer)

    def _check_between_runs(self, what: str) -> None:
        if self in self._running and self._has_free_rounds:
            raise PsrtError(f"rounds go on between this rank's steps: call finish() on every rank before {what}")

    def _idle_gradients(self) -> Gradients:
        self._check_between_runs("using the codecs' state")
        return self._pacer.gradients.settled()

    def attach(self, optimizer: torch.optim.Optimizer | None = None, scaler: Any = None) -> None:
        """Does nothing, since the loss scale never reaches the codecs."""

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._check_between_runs("adding parameters")
        self._plain_class.add_param_group(self, param_group)

    def _own_state(self) -> dict[str, Any]:
        own = {"version": _STATE_VERSION, "pace": type(self._pacer.pace).__name__, **self._pacer.state_dict()}
        return {**super()._own_state(), PACE_KEY: own}

    def _check_loadable(self, state: Mapping[str, Any]) -> None:
        self._check_between_runs("loading a state")
        if (own := state.get(PACE_KEY)) and own.get("version") != _STATE_VERSION:
            raise SetupError(f"the pace's state has version {own.get('version')!r}; this psrt reads {_STATE_VERSION}")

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
        super()._load_own_state(state)
        self._running.discard(self)

    # Gradients stay this rank's own until step(), so these have nothing to do.

    def set_backward_passes_per_step(self, passes: int) -> None:
        self.backward_passes_per_step = checked_passes(passes)

    def synchronize(self) -> None:
        pass

    def skip_synchronize(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


def _check_unclaimed(parameters: list[torch.Tensor]) -> None:
    forget_dropped_ddp(parameters)
    if any(map(belongs_to_ddp, parameters)):
        raise SetupError("DistributedDataParallel averages gradients in lockstep: with a pace, use the bare model")


def keep_pace(
    pace: Pace, optimizer: OptimizerType, named_parameters: NamedParameters | None, compression: Any, passes: int
) -> OptimizerType:
    if not isinstance(pace, Pace):
        raise TypeError(f"pace must be FirstK(k), Async() or LocalSteps(steps), but it is {pace!r}")
    check_plain(optimizer)
    names, passes = names_by_parameter(named_parameters), checked_passes(passes)
    choice = choose_for_gradients(compression)
    lifecycle.init()
    engine = sessions.current().engine
    parameters = list(dict.fromkeys(p for group in optimizer.param_groups for p in group["params"]))
    _check_unclaimed(parameters)
    gradients = Gradients(Group.everyone(engine), "optimizer", choice, in_lockstep=False)
    gradients.add((names.get(p, f"parameter {index}"), p) for index, p in enumerate(parameters))
    kind: type[Pacer[Any]] = FirstKPacer if isinstance(pace, FirstK) else AsyncPacer
    if isinstance(pace, LocalSteps):
        kind = LocalStepsPacer
    elif engine.size == 1 and not engine.config.uses_servers:
        kind = Pacer
    paced = cast(Paced, optimizer)
    pacer = kind(pace, optimizer, gradients, lambda *args, **kwargs: paced._plain_step(*args, **kwargs))
    mix_in(Paced, optimizer)
    paced._pacer, paced._parameter_names, paced.backward_passes_per_step = pacer, names, passes
    paced._gradients, paced._running = gradients, sessions.current().running_paces
    gradients.claim(parameters)
    for parameter in parameters:
        stop_averaging(parameter)
    log_summary(steer(gradients))
    paced._load_own_state(carried_state.loaded_before_wrapping(optimizer))
    if async_by_default() and not isinstance(pace, Async):
        gradients.log("BYTEPS_ENABLE_ASYNC is unused, since the script passes pace= itself")
    return optimizer
