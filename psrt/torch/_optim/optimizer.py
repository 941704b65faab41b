"""DistributedOptimizer: an optimizer that averages its gradients during backward."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch

from psrt.torch._c10d.collectives import Group
from psrt.torch._codecs.choice import choose_for_gradients
from psrt.torch._codecs.control import steer
from psrt.torch._gradients.gradients import Gradients, owner_of
from psrt.torch._optim.averager import Averager
from psrt.torch._optim.wrapping import (
    NamedParameters,
    OptimizerType,
    Wrapper,
    check_plain,
    checked_passes,
    mix_in,
    names_by_parameter,
)
from psrt.torch._relaxed.paced_optimizer import keep_pace
from psrt.torch._relaxed.paces import Async, Pace, async_by_default
from psrt.torch._runtime import lifecycle, sessions
from psrt.torch.ops import push_pull


class Distributed(Wrapper):
    def _distribute(self, names: dict[torch.Tensor, str], averager: Averager) -> None:
        self._parameter_names, self._averager = names, averager
        self._skips_synchronize = False
        self._watch_new_parameters()
        gradients = steer(averager.gradients)
        gradients.attach(cast(torch.optim.Optimizer, self), None)
        if any(owner_of(parameter) is gradients for parameter in gradients.names):
            gradients.log_summary()

    def _idle_gradients(self) -> Gradients:
        self._averager.before_sending()
        return self._averager.gradients.settled()

    def _watch_new_parameters(self) -> None:
        self._averager.watch(self._new_parameters(self._averager.gradients))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._plain_class.add_param_group(self, param_group)
        self._watch_new_parameters()

    def set_backward_passes_per_step(self, passes: int) -> None:
        self._averager.passes_per_step = checked_passes(passes)

    @property
    def backward_passes_per_step(self) -> int:
        return self._averager.passes_per_step

    def synchronize(self) -> None:
        """Makes the gradients final. They already are, unless backward ran fewer times than a step has passes."""
        self._watch_new_parameters()
        self._averager.synchronize()

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Within it, `step()` sends nothing. It never sends a gradient twice in any case."""
        self._skips_synchronize = True
        try:
            yield
        finally:
            self._skips_synchronize = False

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self._watch_new_parameters()
        self._averager.forget_passes()
        self._plain_class.zero_grad(self, *args, **kwargs)

    def _may_unscale_in_step(self) -> bool:
        """All ranks must see the same overflows."""
        if self._averager.has_passes and not self._skips_synchronize:
            self.synchronize()
        return True

    def _distributed_step(self, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        try:
            if closure is not None:
                return self._step_with(closure, *args, **kwargs)
            if not self._skips_synchronize:
                self.synchronize()
            return self._plain_step(*((None, *args) if args else ()), **kwargs)
        finally:
            self._averager.exchanged = False

    def _step_with(self, closure: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        """The optimizer sees the mean loss, since L-BFGS branches on it. The caller gets its own back."""
        losses = []

        def evaluate() -> Any:
            own = closure()
            Distributed.synchronize(self)
            if isinstance(own, torch.Tensor | float):
                name = f"{self._averager.gradients.prefix}/(loss)"
                losses.append((own, push_pull(torch.as_tensor(own).detach(), name=name)))
                return losses[-1][1]
            return own

        returned = self._plain_step(evaluate, *args, **kwargs)
        return next((own for own, mean in losses if mean is returned), returned)


def distribute(
    mixin: type[Distributed],
    optimizer: OptimizerType,
    named_parameters: NamedParameters | None,
    compression: Any,
    passes: int,
) -> OptimizerType:
    check_plain(optimizer)
    names, passes = names_by_parameter(named_parameters), checked_passes(passes)
    choice = choose_for_gradients(compression)
    lifecycle.init()
    mix_in(mixin, optimizer)
    gradients = Gradients(Group.everyone(sessions.current().engine), "optimizer", choice)
    cast(Distributed, optimizer)._distribute(names, Averager(gradients, passes))
    return optimizer


def DistributedOptimizer(
    optimizer: OptimizerType,
    named_parameters: NamedParameters | None = None,
    compression: Any = None,
    backward_passes_per_step: int = 1,
    *,
    pace: Pace | None = None,
) -> OptimizerType:
    """Returns `optimizer`, made to average its gradients over all ranks before `backward()` returns.

    `named_parameters` only makes messages clearer. `compression` defaults to `PSRT_COMPRESSION`. With several
    passes for a step, gradients add up locally and travel in the last. Weights are not broadcast.

    With a `pace`, or `BYTEPS_ENABLE_ASYNC`, workers leave lockstep, and `step()` does the exchanging instead.
    """
    if pace is None and async_by_default():
        pace = Async()
    if pace is not None:
        return keep_pace(pace, optimizer, named_parameters, compression, backward_passes_per_step)
    return distribute(Distributed, optimizer, named_parameters, compression, backward_passes_per_step)
