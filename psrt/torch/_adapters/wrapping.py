"""What psrt's optimizer wrappers share: they change the optimizer's class in place."""

import itertools
import operator
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar, cast

import torch

from psrt.torch import _compat
from psrt.torch._patches import grad_scaler
from psrt.torch._synchronizer import carried_state, stored
from psrt.torch._synchronizer.carried_state import Carrier
from psrt.torch._synchronizer.control import CompressionControl
from psrt.torch._synchronizer.distributed_checkpoints import HasOwnState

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


def named_parameters_of(
    optimizer: Any, names: dict[torch.Tensor, str], known: Collection[torch.Tensor] = ()
) -> list[tuple[str, torch.Tensor]]:
    """Those that are not `known`. Where `names` lacks one it gains torch's own, or else the position stands for it."""
    groups, taken = optimizer.param_groups, set(names.values())
    for parameter, name in (pair for g in groups for pair in zip(g["params"], g.get("param_names", ()), strict=False)):
        if parameter not in names and name not in taken:
            taken.add(names.setdefault(parameter, name))
    new = dict.fromkeys(p for group in groups for p in group["params"] if p not in known)
    return [(names.get(p, f"parameter {index}"), p) for index, p in enumerate(new, len(known))]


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


class Wrapper(CompressionControl, HasOwnState):
    """Mixed into the optimizer's own class."""

    param_groups: list[dict[str, Any]]
    _parameter_names: dict[torch.Tensor, str]
    _plain_class: type[Any]

    def _plain_step(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def _before_overflow_check(self) -> None:
        """Of a GradScaler."""

    def _after_scaler_step(self) -> None:
        pass

    def _names_by_group(self) -> tuple[tuple[str, ...], ...]:
        """Parameters without a name go by their order among themselves."""
        unnamed = (f"(unnamed {index})" for index in itertools.count())
        named = self._parameter_names
        return tuple(tuple(named.get(p) or next(unnamed) for p in group["params"]) for group in self.param_groups)

    def _add_own_state(self, state: dict[str, Any], is_for_all: bool) -> None:
        owner = self._synchronizer
        state.setdefault(stored.KEY, {"version": stored.VERSION})["names"] = self._names_by_group()
        if owner.table.may_have_state or owner.loaded or owner.pacer:
            carried_state.add_to_optimizers(state, stored.OWN, Carrier(owner, is_for_all=is_for_all))

    def _load_own_state(self, own: Mapping[str, Any]) -> None:
        owner = self._synchronizer
        owner.check_between_runs("loading a state")
        order = list(dict.fromkeys(itertools.chain(*self._saved_order(own) or ())))
        carried_state.load(owner, carried_state.own_among(owner, own.get("states", {}).get(stored.OWN)), order)

    def _saved_order(self, own: Mapping[str, Any]) -> list[list[torch.Tensor]] | None:
        """This optimizer's parameters as the saved one listed them, if it had the same names in the same groups."""
        saved, names = own.get("names", ()), self._names_by_group()
        if sorted(map(sorted, saved)) != sorted(map(sorted, names)):
            return None
        parameters = (parameter for group in self.param_groups for parameter in group["params"])
        named = dict(zip(itertools.chain(*names), parameters, strict=True))
        return [[named[name] for name in of_group] for of_group in saved]

    def state_dict(self) -> dict[str, Any]:
        self._add_own_state(state := self._plain_class.state_dict(self), is_for_all=False)
        return cast(dict[str, Any], state)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Also takes the state of a plain optimizer, or of one with another pace."""
        owner, own = self._synchronizer, stored.of_optimizer(state_dict)
        owner.check_between_runs("loading a state")
        state = carried_state.own_among(owner, own["states"].pop(stored.OWN, None))  # or it raises, and nothing changes
        plain = {key: value for key, value in state_dict.items() if key not in stored.KEYS}
        if (order := self._saved_order(own)) and tuple(map(tuple, own["names"])) != self._names_by_group():
            plain["param_groups"] = _reordered(plain["param_groups"], order, self.param_groups)
        self._plain_class.load_state_dict(self, plain)
        self._load_own_state({**own, "states": {stored.OWN: {owner.table.shard or stored.WHOLE: state}}})

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy has parameters of its own, which nothing averages, so it is a plain optimizer."""
        return _plain_optimizer, (self._plain_class,), cast(Any, self).__getstate__()


def _before_overflow_check(optimizer: object) -> None:
    if isinstance(optimizer, Wrapper):
        optimizer._before_overflow_check()


def _after_scaler_step(optimizer: object) -> None:
    if isinstance(optimizer, Wrapper):
        optimizer._after_scaler_step()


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

    grad_scaler.around_steps(_before_overflow_check, _after_scaler_step)
    _compat.mark_as_wrapped(step, patched_step)
    members = {"_plain_class": plain_class, "_plain_step": plain_step, "step": step}
    optimizer.__class__ = type(plain_class.__name__, (mixin, plain_class), members)
