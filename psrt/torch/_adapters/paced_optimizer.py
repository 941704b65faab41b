"""DistributedOptimizer, and what it gains with a pace."""

import os
import weakref
from typing import Any, cast

import torch
import torch.distributed as dist

from psrt import config
from psrt.errors import SetupError
from psrt.planner.setting import read_pace
from psrt.sync.policy import Async, FirstK, Pace
from psrt.torch import _compat
from psrt.torch._adapters.optimizer import Distributed, distribute
from psrt.torch._adapters.wrapping import NamedParameters, OptimizerType, check_plain
from psrt.torch._autograd import passes
from psrt.torch._autograd.averager import Averager
from psrt.torch._autograd.hooks import forget_dropped_ddp, stop_averaging
from psrt.torch._paces.islands import watch_ddp
from psrt.torch._patches.callers import is_priming_optimizer
from psrt.torch._runtime import sessions
from psrt.torch._synchronizer.control import PaceControl
from psrt.torch._synchronizer.synchronizer import belongs_to_model, owner_of


class Paced(Distributed, PaceControl):
    _awaits_scaled_step = False

    def _distribute(self, names: dict[torch.Tensor, str], averager: Averager) -> None:
        pacer = averager.synchronizer.pacer
        assert pacer is not None
        pacer.optimizers.append(weakref.ref(cast(torch.optim.Optimizer, self)))
        pacer.take_step = self._plain_step
        _compat.leave_unscaling_to_scaler(self)  # so that an overflow skips this rank's step alone
        super()._distribute(names, averager)
        averager.stand_aside = self._stand_aside
        self._last_look.if_others_went_ahead = self._synchronizer.leave_lockstep
        watch_ddp()

    def _watch(self, parameters: list[torch.Tensor]) -> None:
        owner, pacer = self._synchronizer, self._synchronizer.local_steps
        if pacer and pacer.planned:
            return super()._watch(parameters)
        for parameter in parameters:  # it is never in lockstep, so backward sends nothing
            stop_averaging(parameter)
        owner.claim(parameter for parameter in parameters if not belongs_to_model(parameter))

    def _stand_aside(self) -> None:
        self._last_look.go_ahead() if self._averager.is_synchronized else passes.exchange_now(self._averager)
        self._end_step()

    def _start(self) -> None:
        owner = self._synchronizer
        self._watch_new_parameters()
        if not owner.is_running:
            _check_unclaimed(owner.table.trained(), bool(owner.local_steps))
            if owner.local_steps and any(map(belongs_to_model, owner.table.names)):
                owner.local_steps.allows_lockstep = False  # that wrapper has the gradients
                owner.leave_lockstep()
        owner.start()

    def finish(self) -> None:
        """Every rank calls it after its last step, however many it took. It returns with identical replicas."""
        if not self._synchronizer.table.engine.waitlisted:  # a newcomer has no run to finish
            self._synchronizer.stand_aside()
            self._start()
            self._synchronizer.finish()

    def skip_step(self) -> None:
        """In place of a `step()` that only this rank leaves out, so that all ranks exchange at the same point."""
        self._synchronizer.stand_aside()
        self._skip()

    def _skip(self) -> None:
        self._awaits_scaled_step = False
        self._end_step()
        self._start()
        self._synchronizer.after_step(was_taken=False)

    def _distributed_step(self, *args: Any, **kwargs: Any) -> Any:
        if is_priming_optimizer():
            return self._plain_step(*args, **kwargs)
        owner, self._awaits_scaled_step = self._synchronizer, False
        assert owner.pacer is not None
        if owner.in_lockstep:
            loss = super()._distributed_step(*args, **kwargs)
            self._start()
        else:
            self._start()
            owner.before_local_step()
            loss = owner.pacer.step(*args, **kwargs)
            self._end_step()
        owner.after_step(was_taken=True)
        return loss

    def _exchange_the_rest(self) -> None:
        """A run in lockstep starts after its first exchange, which a rank without batches answers first."""
        was_in_lockstep = self._synchronizer.in_lockstep or self._averager.exchanged
        super()._exchange_the_rest()
        if was_in_lockstep:
            self._start()

    def _before_overflow_check(self) -> None:
        self._awaits_scaled_step = True
        super()._before_overflow_check()

    def _after_scaler_step(self) -> None:
        if self._awaits_scaled_step and self._synchronizer.local_steps:
            self._skip()


def _check_unclaimed(parameters: list[torch.Tensor], is_local: bool) -> None:
    forget_dropped_ddp(parameters)
    for owner in filter(None, map(owner_of, filter(belongs_to_model, parameters))):
        if owner.table.shard or owner.pacer or not (owner.table.group.ranks and is_local):
            wrapper = "register_hook" if owner.table.shard else "DistributedDataParallel"
            raise SetupError(f"{wrapper} averages gradients in lockstep: give the pace to that, or use the bare model")


def DistributedOptimizer(
    optimizer: OptimizerType,
    named_parameters: NamedParameters | None = None,
    compression: Any = None,
    backward_passes_per_step: int = 1,
    *,
    pace: Pace | str | os.PathLike[str] | None = None,
    process_group: dist.ProcessGroup | None = None,
) -> OptimizerType:
    """Returns `optimizer`, made to average its gradients over all ranks before `backward()` returns.

    With `named_parameters`, ranks may list the parameters in any order. `compression` defaults to
    `PSRT_COMPRESSION`. With several passes for a step, gradients add up locally and travel in the last. Weights are
    not broadcast.

    Shards are averaged among the ranks that hold the same ones. `process_group` names those where the parameters
    do not, as in a pipeline's stage.

    With a `pace`, or `BYTEPS_ENABLE_ASYNC`, workers leave lockstep, and each calls `finish()` after its last step.
    """
    sessions.install_exit_hooks()
    is_async = config.parse(os.environ).asynchronous
    chosen = read_pace(pace) or (Async() if is_async and pace is None else None)
    if chosen is None:
        return distribute(
            Distributed, optimizer, named_parameters, compression, backward_passes_per_step, process_group
        )
    check_plain(optimizer)
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    is_local = not isinstance(chosen, FirstK | Async)
    if process_group is not None:
        raise SetupError("a pace needs the whole model on every worker, so it takes no process_group")
    if not is_local and any(map(_compat.is_dtensor, parameters)):
        raise SetupError(f"{type(chosen).__name__} needs the whole model on every rank: shards take LocalSteps")
    if isinstance(chosen, FirstK) and isinstance(optimizer, torch.optim.LBFGS):
        raise SetupError("FirstK applies rounds without a backward pass for each, which L-BFGS needs")
    _check_unclaimed(parameters, is_local)
    distribute(Paced, optimizer, named_parameters, compression, backward_passes_per_step, pace=chosen)
    if is_async and not isinstance(chosen, Async):
        cast(Paced, optimizer)._synchronizer.table.log(
            "BYTEPS_ENABLE_ASYNC is unused, since the script passes pace= itself"
        )
    return optimizer
