"""DistributedOptimizer: an optimizer that averages its gradients during backward."""

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar, cast

import torch

from psrt.torch import _lifecycle, _session
from psrt.torch._averager import Averager
from psrt.torch._codec_choice import choose_for_gradients
from psrt.torch._collectives import Group
from psrt.torch._compression_control import CompressionControl, steer
from psrt.torch._gradients import Gradients, owner_of
from psrt.torch.ops import push_pull

OptimizerType = TypeVar("OptimizerType", bound=torch.optim.Optimizer)
NamedParameters = Iterable[tuple[str, torch.Tensor]] | Mapping[str, torch.Tensor]


def _passes(count: int) -> int:
    if operator.index(count) < 1:
        raise ValueError(f"backward_passes_per_step is {count}, but must be at least 1")
    return count


def _names_by_parameter(named_parameters: NamedParameters | None) -> dict[torch.Tensor, str]:
    pairs = named_parameters.items() if isinstance(named_parameters, Mapping) else named_parameters or ()
    names: dict[torch.Tensor, str] = {}
    taken = set()
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ValueError("named_parameters must hold (name, parameter) pairs, as model.named_parameters() does")
        name, parameter = pair
        # Chaining two models' parameters repeats names, and the order tells them apart.
        names.setdefault(parameter, f"{name} ({len(names)})" if name in taken else name)
        taken.add(name)
    return names


def _plain_optimizer(kind: type[OptimizerType]) -> OptimizerType:
    return kind.__new__(kind)


class Distributed(CompressionControl):
    """Mixed into the optimizer's own class."""

    param_groups: list[dict[str, Any]]
    _plain_class: type[Any]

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
        known = self._averager.gradients.names
        new = dict.fromkeys(p for group in self.param_groups for p in group["params"] if p not in known)
        self._averager.watch(
            [(self._parameter_names.get(p, f"parameter {index}"), p) for index, p in enumerate(new, len(known))]
        )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._plain_class.add_param_group(self, param_group)
        self._watch_new_parameters()

    def set_backward_passes_per_step(self, passes: int) -> None:
        self._averager.passes_per_step = _passes(passes)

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

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """A GradScaler asks this just before it looks for overflows, which all ranks must see alike."""
        if self._averager.has_passes and not self._skips_synchronize:
            self.synchronize()
        name = "_step_supports_amp_scaling"
        return bool(vars(self).get(name, getattr(self._plain_class, name, False)))

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, value: bool) -> None:
        vars(self)["_step_supports_amp_scaling"] = value

    def _plain_step(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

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

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy has parameters of its own, which nothing averages, so it is a plain optimizer."""
        return _plain_optimizer, (self._plain_class,), cast(Any, self).__getstate__()


def distribute(
    mixin: type[Distributed],
    optimizer: OptimizerType,
    named_parameters: NamedParameters | None,
    compression: Any,
    passes: int,
) -> OptimizerType:
    """Changes the optimizer in place, so that its state, its hooks and its schedulers all carry on."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"expected a torch.optim.Optimizer, not {type(optimizer).__name__}")
    if isinstance(optimizer, Distributed):
        raise ValueError("this optimizer is distributed already")
    names, passes = _names_by_parameter(named_parameters), _passes(passes)
    choice = choose_for_gradients(compression)
    _lifecycle.init()
    plain_class = type(optimizer)
    patched_step = vars(optimizer).pop("step", None)  # an earlier learning-rate scheduler's

    def plain_step(self: Any, *args: Any, **kwargs: Any) -> Any:
        return patched_step(*args, **kwargs) if patched_step else plain_class.step(self, *args, **kwargs)

    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._distributed_step(*args, **kwargs)

    # torch reads these marks to see that the step is already wrapped for its hooks and its schedulers.
    vars(step).update({key: True for key in getattr(patched_step, "__dict__", ()) if key.startswith("_wrapped")})
    vars(step)["hooked"] = True
    members = {"_plain_class": plain_class, "_plain_step": plain_step, "step": step}
    optimizer.__class__ = type(plain_class.__name__, (mixin, plain_class), members)
    gradients = Gradients(Group.everyone(_session.current().engine), "optimizer", choice)
    cast(Distributed, optimizer)._distribute(names, Averager(gradients, passes))
    return optimizer


def DistributedOptimizer(
    optimizer: OptimizerType,
    named_parameters: NamedParameters | None = None,
    compression: Any = None,
    backward_passes_per_step: int = 1,
) -> OptimizerType:
    """Returns `optimizer`, made to average its gradients over all ranks before `backward()` returns.

    `named_parameters` only makes messages clearer. `compression` defaults to `PSRT_COMPRESSION`. With several
    passes for a step, gradients add up locally and travel in the last. Weights are not broadcast.
    """
    return distribute(Distributed, optimizer, named_parameters, compression, backward_passes_per_step)
