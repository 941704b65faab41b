"""For a model with a pace: when the script trains it, when a step is done, and when it loads other weights."""

import collections
import functools
import math
import os
import statistics
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, cast

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from psrt import config
from psrt.errors import SetupError
from psrt.planner.plan import Plan
from psrt.planner.setting import AutoPace, check_pace_of_model, read_pace
from psrt.sync.policy import Pace
from psrt.torch import _compat
from psrt.torch._autograd.keeper import Keeper
from psrt.torch._paces.shown_weights import ShownWeights
from psrt.torch._patches import grad_scaler, module_mode, module_state
from psrt.torch._patches.callers import is_priming_optimizer
from psrt.torch._patches.module_calls import TrainingCalls
from psrt.torch._patches.patching import once, undoers
from psrt.torch._replica.copies import make_equal
from psrt.torch._replica.digests import digests
from psrt.torch._runtime import residents, sessions
from psrt.torch._synchronizer.synchronizer import Synchronizer, owner_of

_by_module: "weakref.WeakKeyDictionary[torch.nn.Module, weakref.ref[ModelSteps]]" = weakref.WeakKeyDictionary()
_all: "weakref.WeakSet[ModelSteps]" = weakref.WeakSet()
unmerged_steps: dict[str, int] = {}  # by model, which may be gone by the time of the summary


def refuse_async(wrapper: str) -> None:
    """Does not join the job, so that a wrapper can check its arguments first."""
    sessions.install_exit_hooks()
    if config.parse(os.environ).asynchronous:
        raise SetupError(
            f"BYTEPS_ENABLE_ASYNC is set, but {wrapper} averages gradients in lockstep, and asynchronous training "
            "exchanges weights after each step: use DistributedOptimizer, or unset the variable"
        )


def pace_of_model(given: Any) -> Pace | Plan | AutoPace | None:
    """It defaults to `PSRT_PACE`."""
    settings = config.parse(os.environ)
    check_pace_of_model(pace := read_pace(settings.pace if given is None else given))
    if pace and settings.min_workers:
        raise SetupError(
            "a model with a pace trains on a fixed set of ranks: unset PSRT_MIN_WORKERS, "
            "or give the pace to the bare model's DistributedOptimizer"
        )
    return pace


class ModelSteps(Keeper):
    """The model keeps it, so that a new wrapper finds the steps that were taken under a dropped one."""

    def __init__(self, synchronizer: Synchronizer, module: torch.nn.Module, shares_buffers: bool = False) -> None:
        pacer, table = synchronizer.local_steps, synchronizer.table
        assert pacer is not None and isinstance(pacer.outer, ShownWeights)
        self._synchronizer, self._pacer, self._weights, self._module = synchronizer, pacer, pacer.outer, module
        synchronizer.model_steps, self._shares_buffers = self, shares_buffers
        _by_module.update(dict.fromkeys(module.modules(), weakref.ref(self)))
        self.give_to(table.in_name_order()[0])
        _all.add(self)
        weakref.finalize(self, _watch_calls_while_showing).atexit = False
        self._ever_trained = self._now_trained()
        self._sharded = list(filter(_compat.is_fully_sharded, module.modules()))
        self._stepping, self._stepped = set[int](), dict[int, bool]()  # optimizers; whether each took its step
        self._is_mid_step, self._trains_in_eval_mode, self._has_gradients = True, not module.training, False
        self._passes, self._passes_of_steps = 0, collections.deque[int](maxlen=9)  # those that reduced gradients
        self._was_loaded, self._before_loading = False, cast(int | None, None)
        self._evaluated, self._has_warned = cast(tuple[object, int] | None, None), False  # which round; which step
        self._loaded_pace: Mapping[str, Any] | None = None
        self._digests: list[int] | None = None  # of the weights, until an optimizer has shown itself
        _watch()

    @property
    def parameters(self) -> list[torch.Tensor]:
        """A script may freeze some for a pass, as a GAN does."""
        table = self._synchronizer.table
        return [parameter for parameter in table.in_name_order() if table.names[parameter] in self._ever_trained]

    def _now_trained(self) -> set[str]:
        return {name for parameter, name in self._synchronizer.table.names.items() if parameter.requires_grad}

    def _show(self, is_showing: bool) -> None:
        with self._synchronizer.lockstep.changing():
            if self._weights.show(is_showing):
                self._reshard()
        _watch_calls_while_showing()

    def _reshard(self) -> None:
        for module in self._sharded:  # the root keeps what it has gathered
            cast(Any, module).reshard()

    @property
    def is_training(self) -> bool:
        return torch.is_grad_enabled() and (self._module.training or self._trains_in_eval_mode)

    def before_forward(self) -> None:
        if self.is_training and _compat.backward_pass_number() < 0:
            if residents.is_capturing(self._synchronizer.table.in_name_order()[0].device):
                raise SetupError(f"{residents.CAPTURED}: train this script in lockstep")
            if self._stepped and not self._stepping:  # its other optimizers take turns with these
                self._end_step()
            if self._digests is not None and self._digests != digests(self._pacer.parameters) and not self._was_loaded:
                raise SetupError(
                    f"{self._synchronizer.table.prefix}: a pace counts the steps of a torch.optim.Optimizer that holds "
                    "the model's parameters, but these have changed without one: train this script in lockstep"
                )
            self._train()
        elif not self._module.training:
            self._notice_evaluation()

    def _notice_evaluation(self) -> None:
        """One rank may be evaluating alone, so no round can be had for it."""
        pacer, earlier = self._pacer, self._evaluated
        self._evaluated = (pacer.runs, pacer.outer_steps.total()), pacer.steps
        is_repeated = earlier and earlier[0] == self._evaluated[0] and earlier[1] != pacer.steps
        if is_repeated and self._synchronizer.is_running and not self._has_warned:
            self._has_warned = True
            self._synchronizer.table.log(
                "no round has ended since the last evaluation, so this one sees the same weights, which early stopping "
                "takes for a plateau: evaluate less often, or first call psrt.torch.finish(model) on every rank"
            )

    def before_call(self) -> None:
        """A script may run a part of the model by itself, before the wrapper or after a step inside it."""
        is_wrapped = not self._synchronizer.source.is_dropped()
        if self._weights.is_showing and self.is_training and is_wrapped and _compat.backward_pass_number() < 0:
            self._train()

    def _train(self) -> None:
        self._notice_loaded()
        self._synchronizer.before_local_step()
        self._pacer.driver.expect_step(False)
        self._is_mid_step, self._has_gradients = True, False
        self._show(False)

    def after_backward(self, has_joined: bool = False) -> None:
        """A step's closure may hold the first pass, so the run starts here."""
        self._trains_in_eval_mode |= not self._module.training
        self._notice_loaded()
        self._show(False)
        owner = self._synchronizer
        if owner.is_running and not self._now_trained() <= self._ever_trained:
            owner.finish()  # all ranks have unfrozen them
        self._ever_trained |= self._now_trained()
        owner.start()
        self._passes, self._has_gradients = self._passes + 1, True
        if self._passes_of_steps and not (has_joined or owner.in_lockstep):
            self._pacer.driver.expect_step(self._passes >= statistics.mode(self._passes_of_steps))
        if has_joined and not owner.in_lockstep:  # the others' rounds must not wait for its steps
            self._pacer.retire()
        self._digests = None if self._pacer.optimizers else digests(self._pacer.parameters)

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        if _compat.backward_pass_number() >= 0 or hasattr(optimizer, "consolidate_state_dict"):
            raise SetupError(
                "with a pace each machine steps its whole model after backward, which ZeroRedundancyOptimizer and "
                "optimizers that step during backward do not: train this script in lockstep"
            )
        self._note(optimizer)
        self._show(False)
        if not (self._stepping or self._stepped):
            self._count_skipped_steps()
        self._stepping.add(id(optimizer))

    def _count_skipped_steps(self) -> None:
        """Under a pace one machine alone may meet a bad gradient and skip its step, but all run the same passes."""
        self._pacer.driver.expect_step(False)
        if self._passes_of_steps and self._synchronizer.is_running and not self._synchronizer.in_lockstep:
            usual, rounds = statistics.mode(self._passes_of_steps), self._pacer.driver.rounds
            counted = max(0, rounds.called.clock - rounds.clock)  # the others have gone on without this rank
            with self._synchronizer.lockstep.changing():
                for _ in range(math.ceil(self._passes / usual) - 1 - counted):
                    self._pacer.after_step(was_taken=False)

    def _note(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer not in self._pacer.alive_optimizers():
            self._pacer.optimizers.append(weakref.ref(optimizer))
            self._digests = None

    def after_step(self, optimizer: torch.optim.Optimizer, was_taken: bool) -> None:
        self._note(optimizer)
        self._stepping.discard(id(optimizer))
        if self._is_mid_step:
            self._stepped.setdefault(id(optimizer), was_taken)
        if not self._stepping:  # or one optimizer has called another
            if self._stepped.keys() >= set(map(id, self._pacer.alive_optimizers())):
                self._end_step()
            self._show(True)

    def _end_step(self) -> None:
        was_taken, self._stepped, self._is_mid_step = any(self._stepped.values()), {}, False
        self._passes_of_steps.extend([self._passes] * bool(self._passes))
        self._passes, self._has_gradients = 0, False
        self._pacer.driver.expect_step(False)
        if self._synchronizer.is_running:
            self._synchronizer.after_step(was_taken)
            unmerged_steps[self._synchronizer.table.holders_prefix] = self._pacer.work_in(self._pacer.parameters)

    def after_others_step(self) -> None:
        """A generator's pass through a discriminator is followed by no step of that."""
        if self._has_gradients and not (self._stepping or self._weights.are_overwritten):
            self._pacer.driver.expect_step(False)
            self._show(True)

    def on_mode(self, module: torch.nn.Module) -> None:
        """An evaluation may come between the passes of one step."""
        is_due = module is self._module and self._is_mid_step and not (self._trains_in_eval_mode or self._stepped)
        if is_due and self._weights.is_showing == module.training and not self._weights.are_overwritten:
            self._show(not module.training)

    def shown(self, parameter: Any) -> torch.Tensor:
        values = self._weights.shown(parameter)
        if not _compat.is_dtensor(parameter):
            return values
        return _compat.dtensor_of(
            values, parameter.device_mesh, parameter.placements, parameter.shape, parameter.stride()
        )

    def before_loading(self) -> None:
        self._show(True)
        if self._before_loading is None:
            self._was_loaded, self._before_loading = True, self._weights.digest(self._pacer.parameters)

    def on_loaded(self, pace: Mapping[str, Any] | None) -> None:
        self._loaded_pace, self._was_loaded = pace or self._loaded_pace, True
        if not self._synchronizer.is_running:
            self._notice_loaded()

    def _notice_loaded(self) -> None:
        """One rank alone may load weights to evaluate them, and then put the old ones back."""
        owner, pace, was_loaded = self._synchronizer, self._loaded_pace, self._was_loaded
        before, self._before_loading, self._loaded_pace, self._was_loaded = self._before_loading, None, None, False
        if was_loaded and owner.is_running and not owner.in_lockstep:
            if before is None or before == self._weights.digest(self._pacer.parameters):
                owner.loaded = None
                return self._weights.drop_non_finite()
            self._pacer.stop()
            owner.leave_run()
        if pace and not owner.is_running:
            self._pacer.load_state_dict(pace, list(owner.table.names))

    def finish(self) -> None:
        self._notice_loaded()
        self._stepped, self._is_mid_step, self._passes, table = {}, False, 0, self._synchronizer.table
        self._pacer.driver.expect_step(False)
        self._synchronizer.finish()
        unmerged_steps.pop(table.holders_prefix, None)
        if self._shares_buffers:
            make_equal(table.group, f"{table.prefix} (buffers)", dict(self._module.named_buffers()))
        self._reshard()
        _watch_calls_while_showing()


def steps_of(module: torch.nn.Module) -> ModelSteps | None:
    return _by_module[module]() if module in _by_module else None


def finish_all(model: torch.nn.Module) -> None:
    """Merges every machine's local steps into the model, or those inside it. Every rank calls it, after any step."""
    for steps in filter(None, map(steps_of, model.modules())):
        if steps._synchronizer.is_running:
            steps.finish()


def merge_local_steps(model: torch.nn.Module) -> None:
    """For a framework whose ranks all evaluate or save now."""
    for steps in filter(None, map(steps_of, model.modules())):
        if steps._synchronizer.is_running and not steps._synchronizer.in_lockstep:
            with torch.inference_mode(False):
                steps.finish()


def end_pace(model: torch.nn.Module) -> None:
    """Before another wrapper takes the model over."""
    finish_all(model)
    for module in model.modules():
        _by_module.pop(module, None)
    for parameter in model.parameters():
        ModelSteps.take_from(parameter)


def _steps_over(parameters: Iterable[torch.Tensor]) -> list[ModelSteps]:
    owners = sorted(filter(None, set(map(owner_of, parameters))), key=lambda owner: owner.table.serial)
    return [owner.model_steps for owner in owners if owner.model_steps]


def _stepped_by(optimizer: torch.optim.Optimizer) -> list[ModelSteps]:
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return [] if not _by_module or is_priming_optimizer() else _steps_over(parameters)


@_compat.untraced
def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for steps in _stepped_by(optimizer):
        steps.before_step(optimizer)


@_compat.untraced
def _after_step(optimizer: torch.optim.Optimizer, *_: Any, was_taken: bool = True) -> None:
    for steps in (own := _stepped_by(optimizer)):
        steps.after_step(optimizer, was_taken)
    for steps in [each for each in _all if each not in own]:
        steps.after_others_step()


def _before_overflow_check(optimizer: torch.optim.Optimizer) -> None:
    if _stepped_by(optimizer):
        _compat.leave_unscaling_to_scaler(optimizer)


def _after_mode_change(module: torch.nn.Module) -> None:
    if steps := steps_of(module):
        steps.on_mode(module)


def _before_call(module: torch.nn.Module) -> None:
    if steps := steps_of(module):
        steps.before_call()


@functools.cache
def _training_calls() -> TrainingCalls:
    return TrainingCalls(_before_call)


def _watch_calls_while_showing() -> None:
    _training_calls().switch(any(steps._weights.is_showing for steps in _all))


def _after_saving(module: torch.nn.Module, state: Any, prefix: str) -> None:
    """In the middle of a step, the parameters are this worker's own."""
    for name, parameter in module.named_parameters(prefix[:-1], recurse=False, remove_duplicate=False):
        for steps in _steps_over([parameter]):
            if not steps._weights.is_showing and name in state and state[name] is not parameter:
                state[name] = steps.shown(parameter)


def _before_loading(module: torch.nn.Module, _: object) -> None:
    for steps in _steps_over(module.parameters(recurse=False)):
        steps.before_loading()


@once
def _watch() -> None:
    undoers.extend(
        [register_optimizer_step_pre_hook(_before_step).remove, register_optimizer_step_post_hook(_after_step).remove]
    )
    grad_scaler.around_steps(_before_overflow_check, functools.partial(_after_step, was_taken=False))
    module_mode.after_change(_after_mode_change)
    module_state.after_saving(_after_saving)
    module_state.before_loading(_before_loading)
