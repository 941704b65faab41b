"""What psrt's optimizer wrappers share: they change the optimizer's class in place."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar, cast

import torch

from psrt.torch import _compat
from psrt.torch._codecs.control import CompressionControl
from psrt.torch._gradients.gradients import Gradients

OptimizerType = TypeVar("OptimizerType", bound=torch.optim.Optimizer)
NamedParameters = Iterable[tuple[str, torch.Tensor]] | Mapping[str, torch.Tensor]


def checked_passes(count: int) -> int:
    if operator.index(count) < 1:
        raise ValueError(f"backward_passes_per_step is {count}, but must be at least 1")
    return count


def names_by_parameter(named_parameters: NamedParameters | None) -> dict[torch.Tensor, str]:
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


class Wrapper(CompressionControl, _compat.ScaledOptimizer):
    """Mixed into the optimizer's own class."""

    param_groups: list[dict[str, Any]]
    _parameter_names: dict[torch.Tensor, str]

    def _plain_step(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def _new_parameters(self, gradients: Gradients) -> list[tuple[str, torch.Tensor]]:
        known = gradients.names
        new = dict.fromkeys(p for group in self.param_groups for p in group["params"] if p not in known)
        return [(self._parameter_names.get(p, f"parameter {index}"), p) for index, p in enumerate(new, len(known))]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy has parameters of its own, which nothing averages, so it is a plain optimizer."""
        return _plain_optimizer, (self._plain_class,), cast(Any, self).__getstate__()


def check_plain(optimizer: object) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"expected a torch.optim.Optimizer, not {type(optimizer).__name__}")
    if isinstance(optimizer, Wrapper):
        raise ValueError("this optimizer is distributed already")


def mix_in(mixin: type[Wrapper], optimizer: torch.optim.Optimizer) -> None:
    """In place, so that its state, its hooks and its schedulers all carry on. `step` becomes `_distributed_step`."""
    plain_class = type(optimizer)
    patched_step = vars(optimizer).pop("step", None)  # an earlier learning-rate scheduler's

    def plain_step(self: Any, *args: Any, **kwargs: Any) -> Any:
        return patched_step(*args, **kwargs) if patched_step else plain_class.step(self, *args, **kwargs)

    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._distributed_step(*args, **kwargs)

    _compat.mark_as_wrapped(step, patched_step)
    members = {"_plain_class": plain_class, "_plain_step": plain_step, "step": step}
    optimizer.__class__ = type(plain_class.__name__, (mixin, plain_class), members)
