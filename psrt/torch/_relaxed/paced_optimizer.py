"""An optimizer that exchanges in `step()`, at a pace of the user's choosing."""

import contextlib
from typing import Any, cast

import torch

from psrt.errors import PsrtError, SetupError
from psrt.torch._c10d.collectives import Group
from psrt.torch._codecs.choice import choose_for_gradients
from psrt.torch._codecs.control import steer
from psrt.torch._gradients.gradients import Gradients, owner_of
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
from psrt.torch._relaxed.paces import FirstK, LocalSteps, Pace
from psrt.torch._runtime import lifecycle, sessions

_STATE_KEY, _STATE_VERSION = "psrt_pace", 1


class Paced(Wrapper):
    _pacer: Pacer[Any]
    _running = False
    backward_passes_per_step = 1

    @property
    def rounds(self) -> int:
        """How many of the job's updates these weights hold."""
        return self._pacer.rounds

    def finish(self) -> None:
        """Every rank calls it after its last step, however many it took. It returns with identical replicas."""
        self._start()
        self._pacer.finish()
        self._running = False

    def _distributed_step(self, *args: Any, **kwargs: Any) -> Any:
        self._start()
        return self._pacer.step(*args, **kwargs)

    def _start(self) -> None:
        gradients = self._pacer.gradients
        gradients.add(self._new_parameters(gradients))
        trained = [parameter for parameter in gradients.names if parameter.requires_grad]
        if not self._running:
            _check_unclaimed(trained)
            self._pacer.start(trained)
            self._running, self._generation = True, self._pacer.engine.generation
        elif self._generation != self._pacer.engine.generation:
            raise PsrtError("the ranks were numbered afresh between steps: call finish() on every rank before sync()")
        elif not set(trained) <= set(self._pacer.parameters):
            raise PsrtError("parameters were added or unfrozen between steps: call finish() on every rank first")

    def _check_between_runs(self, what: str) -> None:
        if self._running and isinstance(self._pacer, FirstKPacer | AsyncPacer):
            raise PsrtError(f"rounds go on between this rank's steps: call finish() on every rank before {what}")

    def _idle_gradients(self) -> Gradients:
        self._check_between_runs("using the codecs' state")
        return self._pacer.gradients.settled()

    def attach(self, optimizer: torch.optim.Optimizer | None = None, scaler: Any = None) -> None:
        """Does nothing, since the loss scale never reaches the codecs."""

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._check_between_runs("adding parameters")
        self._plain_class.add_param_group(self, param_group)

    def state_dict(self) -> dict[str, Any]:
        own = {"version": _STATE_VERSION, "pace": type(self._pacer.pace).__name__, **self._pacer.state_dict()}
        return {**self._plain_class.state_dict(self), _STATE_KEY: own}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes the state of a plain optimizer, or of one with another pace."""
        self._check_between_runs("loading a state")
        own = state_dict.get(_STATE_KEY, {})
        if own and own.get("version") != _STATE_VERSION:
            raise SetupError(f"the pace's state has version {own.get('version')!r}; this psrt reads {_STATE_VERSION}")
        self._plain_class.load_state_dict(self, {key: value for key, value in state_dict.items() if key != _STATE_KEY})
        if own.get("pace") == type(self._pacer.pace).__name__:
            self._pacer.load_state_dict(own)
        self._running = False

    # Gradients stay this rank's own until step(), so these have nothing to do.

    def set_backward_passes_per_step(self, passes: int) -> None:
        self.backward_passes_per_step = checked_passes(passes)

    def synchronize(self) -> None:
        pass

    def skip_synchronize(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def _may_unscale_in_step(self) -> bool:
        """So a GradScaler unscales before `step()`, and skips an overflow on this rank alone."""
        return False


def _check_unclaimed(parameters: list[torch.Tensor]) -> None:
    if any(getattr(owner_of(parameter), "kind", None) == "model" for parameter in parameters):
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
    gradients = Gradients(Group.everyone(engine), "optimizer", choice)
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
    gradients.claim(parameters)  # an earlier wrapper gives them up
    steer(gradients).log_summary()
    return optimizer
