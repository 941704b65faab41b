"""FSDP calls each shard's hooks once it has reduced inside the machine. Its gradients leave a group at a time."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import cast

import torch

from psrt.torch import _compat
from psrt.torch._autograd import passes
from psrt.torch._autograd.averager import Averager
from psrt.torch._autograd.hooks import Hooks, stop_averaging, watch_parameters
from psrt.torch._patches import fsdp_backward, fsdp_parameters, fsdp_reduction
from psrt.torch._synchronizer.synchronizer import Route, disown, owner_of


class _Reduced:
    """The shards of the group that FSDP is at, and the stream on which it writes their gradients."""

    def __init__(self) -> None:
        self.parameters: list[torch.Tensor] = []
        self.stream: torch.cuda.Stream | None = None


_reduced = _Reduced()


def on_reduced_shard(parameter: torch.Tensor) -> None:
    if not _reduced.parameters and parameter.is_cuda:
        _reduced.stream = torch.cuda.current_stream(parameter.device)
    _reduced.parameters.append(parameter)


def _shard_averager(parameter: torch.Tensor) -> Averager | None:
    owner = owner_of(parameter)
    return cast(Averager, owner.averager) if owner and owner.table.shard and parameter in owner.table.names else None


def _follow(old: torch.Tensor, new: torch.Tensor) -> None:
    """`load_state_dict(assign=True)` replaces a parameter, and `to_empty` swaps its hooks away."""
    averager = _shard_averager(old)
    if averager and (averager.is_fsdps if new is not old else not Hooks.of(new)):  # an optimizer keeps the old one
        stop_averaging(old)
        disown(old)
        averager.table.replace(old, new)
        watch_parameters(averager, [new], *[on_reduced_shard] * averager.is_fsdps)


def _on_fsdp_backward_end(unreduced: list[torch.Tensor], goes_on: bool) -> None:
    passes.on_fsdp_end(set(filter(None, map(_shard_averager, unreduced))), goes_on)


class _AfterTheMean:
    """A script's post-accumulate hook. FSDP calls it when the gradient is only this machine's."""

    def __init__(self, hook: Callable[[torch.Tensor], object]) -> None:
        self._hook = hook

    def __call__(self, parameter: torch.Tensor) -> None:
        if (averager := _shard_averager(parameter)) and averager.synchronizer.route() is Route.SERVERS:
            averager.put_off[id(parameter), id(self)] = functools.partial(self._hook, parameter)
        else:
            self._hook(parameter)


def _shard_averagers(parameters: Sequence[torch.Tensor]) -> list[Averager]:
    if parameters and (first := _shard_averager(parameters[0])) and first.is_fsdps:  # which has whole groups
        return [first]
    owners = filter(None, dict.fromkeys(map(owner_of, parameters)))
    return [cast(Averager, owner.averager) for owner in owners if owner.table.shard and owner.averager]


def _before_fsdp_reduces(group: _compat.FsdpGroup) -> None:
    _reduced.parameters, _reduced.stream = [], None
    for averager in _shard_averagers(parameters := group.parameters):
        averager.on_arrival()
        for hooks in map(_compat.post_accumulate_hooks, parameters if averager.is_fsdps else ()):
            for key, hook in hooks.items() if len(hooks) > 1 else ():
                if hook is not on_reduced_shard and not isinstance(hook, _AfterTheMean):
                    hooks[key] = _AfterTheMean(hook)


@_compat.untraced
def _after_fsdp_reduces() -> None:
    """The gradients are ready only on FSDP's stream, and backward's must not wait for that."""
    parameters, _reduced.parameters = _reduced.parameters, []
    if parameters and (hooks := Hooks.of(parameters[0])):
        with torch.cuda.stream(_reduced.stream) if _reduced.stream else contextlib.nullcontext():
            passes.on_gradients(hooks.averager, parameters)


def watch_fsdp() -> None:
    fsdp_backward.after_backward(_on_fsdp_backward_end)
    fsdp_parameters.after_reset(_follow)
    fsdp_reduction.before_reducing(_before_fsdp_reduces)
    fsdp_reduction.after_reducing(_after_fsdp_reduces)
