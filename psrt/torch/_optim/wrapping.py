"""What psrt's optimizer wrappers share: they change the optimizer's class in place."""

import itertools
import operator
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar, cast

import torch

from psrt.errors import SetupError
from psrt.torch import _compat
from psrt.torch._codecs.carried_state import KEY, PACE_KEY, Carrier, own_among, unpacked
from psrt.torch._codecs.control import CompressionControl
from psrt.torch._codecs.distributed_checkpoints import HasOwnState
from psrt.torch._gradients.gradients import Gradients

OptimizerType = TypeVar("OptimizerType", bound=torch.optim.Optimizer)
NamedParameters = Iterable[tuple[str, torch.Tensor]] | Mapping[str, torch.Tensor]

_STATE_VERSION = 1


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


def _reordered(
    saved_groups: list[dict[str, Any]], saved_order: list[list[torch.Tensor]], groups: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    """The saved groups, listed as `groups` are, since torch matches them by position."""
    by_members = {frozenset(order): (saved, order) for saved, order in zip(saved_groups, saved_order, strict=True)}
    reordered = []
    for group in groups:
        saved, order = by_members[frozenset(group["params"])]
        positions = {parameter: position for position, parameter in enumerate(order)}
        reordered.append(dict(saved))
        for key in saved.keys() & {"params", "param_names"}:
            reordered[-1][key] = [saved[key][positions[parameter]] for parameter in group["params"]]
    return reordered


def _plain_optimizer(kind: type[OptimizerType]) -> OptimizerType:
    return kind.__new__(kind)


class Wrapper(CompressionControl, HasOwnState, _compat.ScaledOptimizer):
    """Mixed into the optimizer's own class."""

    param_groups: list[dict[str, Any]]
    _parameter_names: dict[torch.Tensor, str]
    _gradients: Gradients

    def _plain_step(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def _new_parameters(self, gradients: Gradients) -> list[tuple[str, torch.Tensor]]:
        known = gradients.names
        new = dict.fromkeys(p for group in self.param_groups for p in group["params"] if p not in known)
        return [(self._parameter_names.get(p, f"parameter {index}"), p) for index, p in enumerate(new, len(known))]

    def _names_by_group(self) -> tuple[tuple[str, ...], ...]:
        """Parameters without a name go by their order among themselves."""
        unnamed = (f"(unnamed {index})" for index in itertools.count())
        named = self._parameter_names
        return tuple(tuple(named.get(p) or next(unnamed) for p in group["params"]) for group in self.param_groups)

    def _own_state(self) -> dict[str, Any]:
        own = {"version": _STATE_VERSION, "names": self._names_by_group()}
        if self._gradients.may_have_state or self._gradients.loaded:
            own[self._gradients.state_key("compression")] = Carrier(self._gradients, self._idle_gradients)
        return {KEY: own}

    def _load_own_state(self, state: Mapping[str, Any]) -> None:
        self._gradients.loaded = unpacked(
            self._gradients, own_among(self._gradients, state.get(KEY, {}), "compression")
        )

    def _saved_order(self, state: Mapping[str, Any]) -> list[list[torch.Tensor]] | None:
        """This optimizer's parameters as the saved one listed them, if it had the same names in the same groups."""
        saved, own = state.get(KEY, {}).get("names", ()), self._names_by_group()
        if sorted(map(sorted, saved)) != sorted(map(sorted, own)):
            return None
        named = dict(
            zip(itertools.chain(*own), (p for group in self.param_groups for p in group["params"]), strict=True)
        )
        return [[named[name] for name in names] for names in saved]

    def state_dict(self) -> dict[str, Any]:
        return {**self._plain_class.state_dict(self), **self._own_state()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Also takes the state of a plain optimizer."""
        own = state_dict.get(KEY) or {"version": _STATE_VERSION}
        if own.get("version") != _STATE_VERSION:
            raise SetupError(
                f"psrt's part of the state_dict has version {own.get('version')!r}; this psrt reads {_STATE_VERSION}"
            )
        if (key := self._gradients.state_key("compression")) in own:
            own = {**own, key: unpacked(self._gradients, own[key]) or {}}
        plain = {key: value for key, value in state_dict.items() if key not in (KEY, PACE_KEY)}
        if (order := self._saved_order({KEY: own})) and tuple(map(tuple, own["names"])) != self._names_by_group():
            plain["param_groups"] = _reordered(plain["param_groups"], order, self.param_groups)
        self._plain_class.load_state_dict(self, plain)
        self._load_own_state({**state_dict, KEY: own})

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
