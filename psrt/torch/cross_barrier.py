"""CrossBarrier: the next forward pass starts while gradients are still on their way."""

import contextlib
from collections.abc import Callable, Container, Iterable
from typing import Any, cast

import torch

from psrt.errors import PsrtError
from psrt.torch import _compat
from psrt.torch._adapters.model_steps import refuse_async
from psrt.torch._adapters.optimizer import Distributed, distribute
from psrt.torch._adapters.wrapping import NamedParameters, OptimizerType
from psrt.torch._autograd import pending_parameter as pending
from psrt.torch._autograd.averager import Averager
from psrt.torch._autograd.outbox import Means, arrived
from psrt.torch._c10d.broadcasts import broadcast_object, broadcast_optimizer_state, broadcast_parameters
from psrt.torch._c10d.lifecycle import init, local_rank, local_size, rank, shutdown, size
from psrt.torch._patches.callers import is_priming_optimizer
from psrt.torch._replica.digests import digests
from psrt.torch._runtime.buffers import in_layout_of
from psrt.torch.compression import Compression

__all__ = [
    "Compression",
    "CrossBarrier",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "init",
    "local_rank",
    "local_size",
    "rank",
    "shutdown",
    "size",
]


class _Crossing(Distributed):
    """`step()` only notes the hyperparameters. Each parameter is updated when something next uses it."""

    def _distribute(self, names: dict[torch.Tensor, str], averager: Averager) -> None:
        self._unstepped: Means = {}  # between backward and step
        self._owed: Means = {}  # between step and use
        self._groups_at_step: dict[torch.Tensor, tuple[int, dict[str, Any]]] = {}
        self._steps_left, self._has_lost_step = 0, False
        averager.before_sending, averager.on_sent = self._update_all, self._hold
        averager.outbox.is_eager = True  # so that each layer waits only for its own
        averager.before_accumulating = self._store_gradients  # a second backward pass adds to the first's means
        self._as_stored: dict[torch.Tensor, int] = {}  # the means' digests, once something has asked for them
        super()._distribute(names, averager)
        self._last_look.if_others_went_ahead = self._check_untouched

    def _hold(self, means: Means) -> None:
        self._update_all()
        self._unstepped, self._as_stored = means, {}
        if not means:
            return self._averager.lockstep.end_step()
        if not all(map(pending.can_watch, means)):
            return self._store_gradients()
        for parameter in means:
            pending.watch(parameter, self._on_use)

    def _on_use(self, parameter: torch.Tensor, of_gradient: bool) -> None:
        if self._averager.table.engine.failed and not of_gradient:
            self._update_what_arrived()
        elif self._unstepped:
            # Clipping, a loss scaler or another forward pass needs the gradients now, as the plain wrapper has them.
            if of_gradient or torch.is_grad_enabled():
                self._store_gradients()
        elif not of_gradient:
            self._update([parameter])

    def _store_gradients(self) -> None:
        means, self._unstepped = self._unstepped, {}
        for parameter in means:
            pending.release(parameter)
        if means:
            self._averager.store(means)
            self._as_stored = dict(zip(means, digests([parameter.grad for parameter in means]), strict=True))

    def _is_blank_beside(self, averaged: Container[torch.Tensor]) -> bool:
        others = (parameter.grad for parameter in self._averager.table.names if parameter not in averaged)
        return not any(gradient is not None and gradient.any() for gradient in others)

    def _check_untouched(self) -> None:
        stored = self._as_stored
        if digests([parameter.grad for parameter in stored]) != list(stored.values()) or not self._is_blank_beside(
            stored
        ):
            raise PsrtError(
                "this rank changed a gradient after backward while other ranks did not, and CrossBarrier has let those "
                "step without waiting: change it on every rank, or call synchronize() on every rank before step()"
            )

    @_compat.untraced
    def _make_final(self, in_step: bool) -> None:
        self._exchange_the_rest()
        self._store_gradients()
        self._last_look.take(in_step)

    def synchronize(self) -> None:
        """Applies every update that is owed, and makes final the gradients of a backward pass not yet stepped."""
        self._update_all()
        if self._averager.has_passes or self._averager.exchanged:
            self._make_final(in_step=False)

    def _distributed_step(self, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        if is_priming_optimizer():
            return self._plain_step(closure, *args, **kwargs)
        if closure is None and not self._skips_synchronize:
            self._exchange_the_rest()
        self._steps_left -= 1
        may_wait = closure is None and not args and not kwargs and self._steps_left != 0
        if not (may_wait and self._unstepped and self._is_blank_beside(self._unstepped)):
            return self._step_now(closure, *args, **kwargs)
        if not self._skips_synchronize:
            self._last_look.go_ahead()
        noise = self._averager.lockstep.noise
        try:
            noise.is_paused = True
            return _step_later_between_hooks(self)
        finally:
            noise.is_paused = False

    def _step_later(self) -> None:
        self._owed, self._unstepped = self._unstepped, {}
        self._end_step()
        for parameter, handle in self._owed.items():
            if parameter.grad is None:  # other ranks have one, and a later step must find it zeroed on all or none
                is_dense = bool(handle.operations)
                parameter.grad = torch.zeros_like(parameter if is_dense else handle.wait()[parameter])
        for index, group in enumerate(self.param_groups):
            settings = {key: value.clone() if torch.is_tensor(value) else value for key, value in group.items()}
            self._groups_at_step.update(dict.fromkeys(group["params"], (index, settings)))
        # The rest are stepped as they stand: momentum moves a parameter whose gradient was zeroed.
        self._step_only([p for p in self._groups_at_step if p not in self._owed and p.grad is not None])
        _compat.mark_as_stepped(self)

    def _step_now(self, closure: Callable[[], Any] | None, *args: Any, **kwargs: Any) -> Any:
        self._update_all()
        self._store_gradients()
        self._averager.on_sent = self._averager.store
        try:
            return super()._distributed_step(closure, *args, **kwargs)
        finally:
            self._averager.on_sent = self._hold

    def _update_all(self) -> None:
        self._update(list(self._owed))

    def _update_what_arrived(self) -> None:
        """The job has failed, and the weights must stay readable for a checkpoint."""
        for parameter in list(self._owed):
            with contextlib.suppress(PsrtError):
                self._update([parameter])

    def _update(self, parameters: Iterable[torch.Tensor]) -> None:
        due = {parameter: self._owed.pop(parameter) for parameter in parameters if parameter in self._owed}
        if not due:
            return
        for parameter in due:
            pending.release(parameter)
        # The use may be inside autocast or inference mode, which the optimizer's state must not inherit.
        with torch.inference_mode(False), torch.autocast(next(iter(due)).device.type, enabled=False):
            current = {parameter: parameter.grad for parameter in due}
            try:
                means = arrived(due)
            except PsrtError:
                self._warn_of_lost_step()
                raise
            for parameter, mean in means.items():
                parameter.grad = in_layout_of(parameter, mean)
            self._step_only(due)
            for parameter, gradient in current.items():
                parameter.grad = gradient
        if not self._owed:
            self._averager.lockstep.end_step()

    def _warn_of_lost_step(self) -> None:
        if not self._has_lost_step:
            self._has_lost_step = True
            self._averager.table.log(
                "some gradients of the last step never arrived, so their parameters are a step behind"
            )

    def _step_only(self, parameters: Iterable[torch.Tensor]) -> None:
        subsets: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {}
        for parameter in parameters:
            index, settings = self._groups_at_step[parameter]
            subsets.setdefault(index, (settings, {**settings, "params": []}))[1]["params"].append(parameter)
        if not subsets:
            return
        groups = self.param_groups
        narrowed = {
            "param_groups": [subset for _, subset in subsets.values()],
            **{name: {} for name in _compat.STEP_HOOKS},
        }
        whole = {name: getattr(self, name) for name in narrowed}
        vars(self).update(narrowed)
        try:
            self._plain_step()
        finally:
            vars(self).update(whole)
        for index, (settings, subset) in subsets.items():  # some optimizers count their steps in the group
            groups[index].update({k: v for k, v in subset.items() if k != "params" and v is not settings.get(k)})

    def state_dict(self) -> Any:
        self._update_what_arrived() if self._averager.table.engine.failed else self._update_all()
        return super().state_dict()

    def load_state_dict(self, state_dict: Any) -> None:
        self._update_all()
        super().load_state_dict(state_dict)


_step_later_between_hooks = torch.optim.Optimizer.profile_hook_step(_Crossing._step_later)


def CrossBarrier(
    model: torch.nn.Module,
    optimizer: OptimizerType,
    named_parameters: NamedParameters | None = None,
    compression: Any = None,
    backward_passes_per_step: int = 1,
    num_steps: int = 10**6,
) -> OptimizerType:
    """A `DistributedOptimizer` that does not wait at the end of a step, and gives the same weights.

    The optimizer must update each parameter independently of the others. Step number `num_steps` waits as usual.
    """
    refuse_async("CrossBarrier")
    named = model.named_parameters() if named_parameters is None else named_parameters
    crossing = cast(_Crossing, distribute(_Crossing, optimizer, named, compression, backward_passes_per_step))
    crossing._steps_left = num_steps
    # An update for each layer is cheaper than one for each tensor, and reaches extensions that bypass torch's dispatch.
    for module in model.modules():
        if next(module.parameters(recurse=False), None) is not None:
            with contextlib.suppress(RuntimeError):  # script modules may take no hooks
                module.register_forward_pre_hook(_UpdateLayer(crossing), prepend=True)
    return optimizer


class _UpdateLayer:
    def __init__(self, crossing: _Crossing | None) -> None:
        self._crossing = crossing

    @_compat.untraced
    def __call__(self, module: torch.nn.Module, inputs: Any) -> None:
        if self._crossing:
            self._crossing._update(module.parameters(recurse=isinstance(module, torch.jit.ScriptModule)))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model has no optimizer."""
        return _UpdateLayer, (None,)
