"""For a model with a pace: when the script trains it, when a step is done, and when it loads other weights."""

import functools
import os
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
from psrt.torch._paces.shown_weights import ShownWeights
from psrt.torch._patches import grad_scaler, module_mode, module_state
from psrt.torch._patches.callers import is_priming_optimizer
from psrt.torch._patches.patching import once, undoers
from psrt.torch._replica.digests import digests
from psrt.torch._runtime import sessions
from psrt.torch._synchronizer.synchronizer import Synchronizer, owner_of

_by_module: "weakref.WeakKeyDictionary[torch.nn.Module, weakref.ref[ModelSteps]]" = weakref.WeakKeyDictionary()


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


class ModelSteps:
    def __init__(self, synchronizer: Synchronizer, module: torch.nn.Module) -> None:
        pacer = synchronizer.local_steps
        assert pacer is not None and isinstance(pacer.outer, ShownWeights)
        self._synchronizer, self._pacer, self._weights, self._module = synchronizer, pacer, pacer.outer, module
        synchronizer.model_steps, _by_module[module] = self, weakref.ref(self)
        self._sharded = list(filter(_compat.is_fully_sharded, module.modules()))
        self._stepping, self._stepped = set[int](), dict[int, bool]()  # optimizers; whether each took its step
        self._is_mid_step, self._trains_in_eval_mode, self._was_loaded = True, not module.training, False
        self._loaded_pace: Mapping[str, Any] | None = None
        self._digests: list[int] | None = None  # of the weights, until an optimizer has shown itself
        _watch()

    def _show(self, is_showing: bool) -> None:
        with self._synchronizer.lockstep.changing():
            if self._weights.show(is_showing):
                for module in self._sharded:  # the root keeps what it has gathered
                    cast(Any, module).reshard()

    @property
    def is_training(self) -> bool:
        return torch.is_grad_enabled() and (self._module.training or self._trains_in_eval_mode)

    def before_forward(self) -> None:
        if self.is_training and _compat.backward_pass_number() < 0:
            if self._stepped and not self._stepping:  # its other optimizers take turns with these
                self._end_step()
            if self._digests is not None and self._digests != digests(self._pacer.parameters) and not self._was_loaded:
                raise SetupError(
                    f"{self._synchronizer.table.prefix}: a pace counts the steps of a torch.optim.Optimizer that holds "
                    "the model's parameters, but these have changed without one: train this script in lockstep"
                )
            self._train()

    def _train(self) -> None:
        self._notice_loaded()
        self._synchronizer.before_local_step()
        self._is_mid_step = True
        self._show(False)

    def after_backward(self, has_joined: bool = False) -> None:
        """A step's closure may hold the first pass, so the run starts here."""
        self._trains_in_eval_mode |= not self._module.training
        self._notice_loaded()
        self._show(False)
        owner = self._synchronizer
        if owner.is_running and not set(owner.table.trained()) <= set(self._pacer.parameters):
            owner.finish()  # all ranks have unfrozen them
        owner.start()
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
        self._stepping.add(id(optimizer))
        self._show(False)

    def _note(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer not in self._pacer.alive_optimizers():
            self._pacer.optimizers, self._digests = [*self._pacer.optimizers, weakref.ref(optimizer)], None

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
        if self._synchronizer.is_running:
            self._synchronizer.after_step(was_taken)

    def on_mode(self) -> None:
        """An evaluation may come between the passes of one step."""
        if self._is_mid_step and not (self._trains_in_eval_mode or self._stepped):
            self._show(not self._module.training)

    def shown(self, parameter: Any) -> torch.Tensor:
        values = self._weights.shown(parameter)
        if not _compat.is_dtensor(parameter):
            return values
        return _compat.dtensor_of(
            values, parameter.device_mesh, parameter.placements, parameter.shape, parameter.stride()
        )

    def before_loading(self) -> None:
        self._show(True)
        self._was_loaded = True

    def on_loaded(self, pace: Mapping[str, Any] | None) -> None:
        self._loaded_pace, self._was_loaded = pace or self._loaded_pace, True
        if not self._synchronizer.is_running:
            self._notice_loaded()

    def _notice_loaded(self) -> None:
        """One rank alone may load weights to evaluate them, and then put the old ones back."""
        owner, pace, was_loaded = self._synchronizer, self._loaded_pace, self._was_loaded
        self._loaded_pace, self._was_loaded = None, False
        if was_loaded and owner.is_running and not owner.in_lockstep:
            if not self._weights.were_replaced():
                owner.loaded = None
                return
            self._pacer.stop()
            owner.leave_run()
        if pace and not owner.is_running:
            self._pacer.load_state_dict(pace, list(owner.table.names))

    def finish(self) -> None:
        self._notice_loaded()
        self._stepped, self._is_mid_step = {}, False
        self._synchronizer.finish()
        for module in self._sharded:
            cast(Any, module).reshard()


def steps_of(module: torch.nn.Module) -> ModelSteps | None:
    return _by_module[module]() if module in _by_module else None


def finish_all(model: torch.nn.Module) -> None:
    """Merges every machine's local steps into the model, or those inside it. Every rank calls it, after any step."""
    for steps in filter(None, map(steps_of, model.modules())):
        if steps._synchronizer.is_running:
            steps.finish()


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
    for steps in _stepped_by(optimizer):
        steps.after_step(optimizer, was_taken)


def _before_overflow_check(optimizer: torch.optim.Optimizer) -> None:
    if _stepped_by(optimizer):
        _compat.leave_unscaling_to_scaler(optimizer)


def _after_mode_change(module: torch.nn.Module) -> None:
    if steps := steps_of(module):
        steps.on_mode()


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
