"""Averages an optimizer's gradients during backward.

A gradient leaves as soon as it is ready. When backward ends, the ranks compare what each parameter went through,
and settle what that early start could not know: gradients that some ranks lack, or that grew after they left.
"""

import enum
import functools
import gc
import itertools
import weakref
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

import torch

from psrt.torch import _compat
from psrt.torch._c10d.collectives import Plan
from psrt.torch._c10d.handle import Handle
from psrt.torch._gradients.gradients import Gradients, owner_of
from psrt.torch._optim import passes
from psrt.torch._optim.keeper import Keeper
from psrt.torch._runtime import sessions

Means = dict[torch.Tensor, Handle[torch.Tensor]]


class _Use(enum.IntEnum):
    """The highest over all ranks decides."""

    NONE = 0
    DENSE = 1
    GREW = 2
    SPARSE = 3


def _use_of(gradient: torch.Tensor) -> _Use:
    return _Use.SPARSE if gradient.is_sparse else _Use.DENSE


class _Hooks(Keeper):
    def __init__(self, averager: "Averager", parameter: torch.Tensor) -> None:
        self.averager = averager
        frozen = not parameter.requires_grad  # for now: only a tensor that requires a gradient takes a hook
        self.handles = [parameter.requires_grad_(True).register_post_accumulate_grad_hook(_on_gradient)]
        if averager.gradients.kind == "optimizer":  # FSDP calls no such hook
            before = weakref.WeakMethod(averager.on_arrival)
            self.handles.append(
                parameter.register_hook(torch.compiler.disable(lambda _: (call := before()) and call()))
            )
        parameter.requires_grad_(not frozen)


@_compat.untraced
def _on_gradient(parameter: torch.Tensor) -> None:
    if hooks := _Hooks.of(parameter):
        hooks.averager.on_gradient(parameter)


def stop_averaging(parameter: torch.Tensor) -> None:
    if earlier := _Hooks.take_from(parameter):
        for handle in earlier.handles:
            handle.remove()


def belongs_to_ddp(parameter: torch.Tensor) -> bool:
    return getattr(owner_of(parameter), "kind", None) == "model"


def forget_dropped_ddp(parameters: Iterable[torch.Tensor]) -> None:
    """Or each rank's garbage collector would decide who averages them."""
    if any(map(belongs_to_ddp, parameters)):
        gc.collect()


class Averager:
    def __init__(self, gradients: Gradients, passes_per_step: int) -> None:
        self.gradients, self.passes_per_step = gradients, passes_per_step
        self.before_accumulating: Callable[[], None] = lambda: None
        self.before_sending: Callable[[], None] = lambda: None
        self.on_sent: Callable[[Means], None] = self.store
        self.exchanged = False
        self._passes, self._last_pass = 0, -1
        self._has_lost_pass = False  # so gradients that have left may no longer exist
        self._streams: set[torch.cuda.Stream] = set()  # on which FSDP has written gradients
        self._uses: dict[torch.Tensor, _Use] = {}
        self._held: dict[torch.Tensor, weakref.ref[torch.Tensor]] = {}
        self._means: Means = {}
        self.put_off: dict[tuple[int, int], Callable[[], object]] = {}  # the script's hooks, until the means arrive
        self._grows_late: set[torch.Tensor] = set()
        self._consensus: Handle[list[int]] | None = None
        self.listed_as = ""  # tells apart orders of parameters that have only positions for names
        self._label = 0, ""
        gradients.accumulation = self
        _compat.run_callbacks_after_compiled_backward()
        if gradients.shard:
            watch_fsdp()

    def watch(self, named_parameters: Iterable[tuple[str, torch.Tensor]]) -> None:
        """A DDP wrapper keeps its parameters. An earlier optimizer gives them up."""
        named = [(n, p) for n, p in named_parameters if p.is_floating_point() or p.is_complex()]
        self.gradients.add(named)
        forget_dropped_ddp(parameter for _, parameter in named)
        for _, parameter in named:
            if not belongs_to_ddp(parameter):
                self.gradients.claim([parameter])
                stop_averaging(parameter)
                _Hooks(self, parameter).give_to(parameter)

    def follow(self, old: torch.Tensor, new: torch.Tensor) -> None:
        """`load_state_dict(assign=True)` replaces a parameter, and `to_empty` swaps its hooks away."""
        has_lost_hooks = new is old and not _Hooks.of(new)
        is_replaced = new is not old and self._is_fsdps  # an optimizer goes on holding the old one
        if has_lost_hooks or is_replaced:
            stop_averaging(old)
            self.gradients.replace(old, new)
            _Hooks(self, new).give_to(new)

    def _owns(self, parameter: torch.Tensor) -> bool:
        return owner_of(parameter) is self.gradients

    def on_arrival(self) -> None:
        """Before backward adds to a gradient."""
        self.before_accumulating()
        self.gradients.earlier_passes.before_pass()

    def on_gradient(self, parameter: torch.Tensor) -> None:
        if not self._owns(parameter):
            return
        with passes.lock:
            last_pass, self._last_pass = self._last_pass, _compat.backward_pass_number()
            is_first = self not in passes.reached or last_pass != self._last_pass
            if self._passes and is_first and self._was_cleared():
                self.forget_passes()
            passes.on_gradient(self)
            if self.gradients.shard and parameter.is_cuda:
                self._streams.add(torch.cuda.current_stream(parameter.device))
            if parameter in self._means:
                self._uses[parameter] = _Use.GREW
                self._grows_late.add(parameter)
            elif parameter.grad is not None:
                self._uses[parameter] = _use_of(parameter.grad)
                may_leave = self._passes + 1 >= self.passes_per_step and self.gradients.loaded is None
                if may_leave and not parameter.grad.is_sparse and parameter not in self._grows_late:
                    self._send(parameter)

    @property
    def _is_fsdps(self) -> bool:
        return self.gradients.kind == "model" and bool(self.gradients.shard)

    def _was_cleared(self) -> bool:
        """Whether the gradients of the passes so far are gone, as after a model's own `zero_grad()`."""
        is_gone = (parameter.grad is None or parameter.grad is not held() for parameter, held in self._held.items())
        return bool(self._held) and not torch.is_grad_enabled() and all(is_gone)

    def _send(self, parameter: torch.Tensor) -> None:
        self.before_sending()
        # A copy, since autograd may yet add to the gradient.
        if parameter.grad is None:
            mean = torch.zeros_like(_compat.local_part(parameter), memory_format=torch.contiguous_format)
        else:
            mean = _compat.local_part(parameter.grad).detach().to_dense().clone(memory_format=torch.contiguous_format)
        self.gradients.begin_step()
        plans = []
        if left_out := self.gradients.left_out:
            left_out.take_out(parameter, mean)
            plans.append(Plan([], lambda: left_out.put_back(parameter, mean)))
        self._means[parameter] = self.gradients.group.start([self.gradients.average(parameter, mean), *plans], mean)

    @property
    def has_passes(self) -> bool:
        """Whether gradients have added up locally and not yet travelled."""
        return self._passes > 0

    def count_pass(self) -> bool:
        """Whether the gradients are due."""
        self._passes += 1
        if self._passes < self.passes_per_step:  # autograd adds to a dense gradient in place
            dense = (parameter for parameter, use in self._uses.items() if use == _Use.DENSE)
            self._held = {parameter: weakref.ref(parameter.grad) for parameter in dense if parameter.grad is not None}
        return self._passes >= self.passes_per_step

    def count_unreduced_pass(self) -> None:
        """FSDP has kept its gradients, so it cannot be the last."""
        self._passes = min(self._passes + 1, self.passes_per_step - 1)

    def label(self) -> str:
        """Ranks whose parameters have other names fail on it, instead of waiting for each other's."""
        parameters = self.gradients.in_name_order()
        if self._label[0] != len(parameters):
            checksum = zlib.crc32(ascii([self.gradients.own_name(p) for p in parameters]).encode())
            self._label = len(parameters), f"{len(parameters)} parameters whose names have the checksum {checksum:08x}"
        return self.gradients.state_key(self._label[1]) + self.listed_as

    def next_exchange(self) -> int:
        """A checksum of its wrapper's name, and its own number. Both are the same on all ranks."""
        prefix = self.gradients.prefix
        return (zlib.crc32(prefix.encode()) + 1 << 30) + sessions.current().counters[f"{prefix} exchanges"] % (1 << 30)

    def begin_exchange(self, beside: list[int]) -> None:
        """`beside` tells the other ranks which exchanges this one waits for meanwhile."""
        gradients = self.gradients
        self.before_sending()
        if gradients.kind == "model":  # DDP's Python reducer says nothing of the passes under no_sync()
            self.use_all_gradients()
        sessions.current().next_number(f"{gradients.prefix} exchanges")
        while self._streams:  # FSDP itself does not wait under set_is_last_backward(False)
            stream = self._streams.pop()
            torch.cuda.current_stream(stream.device).wait_stream(stream)
        own_uses = (self._uses.get(parameter, _Use.NONE) for parameter in gradients.in_name_order())
        uses = [*beside, self._has_lost_pass, *own_uses]
        self._consensus = gradients.group.vote(f"{gradients.prefix}/(parameters in use)", uses, label=self.label())
        gradients.begin_step()

    def finish_sending(self) -> Means:
        assert self._consensus is not None
        tally = self._consensus.wait()
        any_lost_pass, *uses = tally[passes.SLOTS :]
        passes.note_awaited(tally[: passes.SLOTS])
        for parameter, use in zip(self.gradients.in_name_order(), uses, strict=True):
            if use == _Use.SPARSE:
                gradient = parameter.grad if parameter.grad is not None else no_rows(parameter)
                mean = self.gradients.average_sparse(parameter, gradient)
                self._means[parameter] = self.gradients.group.start([], mean)
            elif use and parameter not in self._means:
                self._send(parameter)
            if use == _Use.GREW:
                self._grows_late.add(parameter)
                self._send(parameter)
        means, self._means, self._uses = self._means, {}, {}
        self._passes, self._held, self.exchanged, self._has_lost_pass = 0, {}, True, False
        return self._without_lost(means) if any_lost_pass else means

    def _without_lost(self, means: Means) -> Means:
        """A parameter that only a failed pass reached has no gradient, which is not the same as zeros."""
        self._grows_late.clear()
        parameters, name = self.gradients.in_name_order(), f"{self.gradients.prefix}/(gradients left)"
        left = self.gradients.group.vote(name, [parameter.grad is not None for parameter in parameters]).wait()
        return {parameter: means[parameter] for parameter in itertools.compress(parameters, left) if parameter in means}

    def store(self, means: Means) -> None:
        """Waits for the means, and makes them the parameters' gradients."""
        self.gradients.end_step()
        for parameter, handle in means.items():
            mean = handle.wait()
            if parameter.grad is None or mean.is_sparse:
                parameter.grad = in_layout_of(parameter, mean)
            else:
                _compat.local_part(parameter.grad).detach().copy_(mean)
        hooks, self.put_off = self.put_off, {}
        with torch.no_grad():
            for hook in hooks.values():
                hook()

    def synchronize(self) -> None:
        """Exchanges what backward has not: too few passes, or gradients that were set by hand."""
        if (self.exchanged and not self.has_passes) or not any(map(self._owns, self.gradients.names)):
            return
        passes.exchange_now(self)

    def use_all_gradients(self) -> None:
        self.before_sending()
        for parameter in filter(self._owns, self.gradients.names):
            if parameter.grad is not None:
                self._uses.setdefault(parameter, _use_of(parameter.grad))

    def forget_passes(self) -> None:
        self._passes, self._held, self.exchanged, self._uses = 0, {}, False, {}
        if self._means:
            self.distrust_sent()

    def distrust_sent(self) -> None:
        """What a failed pass has sent may have been cleared since."""
        self._uses.update(dict.fromkeys(self._means, _Use.GREW))
        self._has_lost_pass = True

    def state_dict(self) -> dict[str, Any]:
        uses = {self.gradients.own_name(parameter): int(use) for parameter, use in self._uses.items()}
        return {"passes": self._passes, "exchanged": self.exchanged, "uses": uses}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._passes, self.exchanged = state["passes"], state["exchanged"]
        named = {self.gradients.own_name(parameter): parameter for parameter in self.gradients.names}
        self._uses = {named[name]: _Use(use) for name, use in state["uses"].items()}


def in_layout_of(parameter: torch.Tensor, mean: torch.Tensor) -> torch.Tensor:
    """Fused optimizers need a gradient to have its parameter's strides."""
    if mean.is_sparse or (parameter.is_contiguous() and not _compat.is_dtensor(parameter)):
        return mean
    gradient = torch.empty_like(parameter)
    _compat.local_part(gradient).copy_(mean)
    return gradient


def no_rows(parameter: torch.Tensor) -> torch.Tensor:
    indices = torch.empty((1, 0), dtype=torch.int64, device=parameter.device)
    values = parameter.new_empty((0, *parameter.shape[1:]))
    return torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=True)


def _shard_averager(parameter: torch.Tensor) -> Averager | None:
    owner = owner_of(parameter)
    return cast(Averager, owner.accumulation) if owner and owner.shard and parameter in owner.names else None


def _follow(old: torch.Tensor, new: torch.Tensor) -> None:
    if averager := _shard_averager(old):
        averager.follow(old, new)


def _on_fsdp_backward_end(unreduced: list[torch.Tensor], goes_on: bool) -> None:
    passes.on_fsdp_end(set(filter(None, map(_shard_averager, unreduced))), goes_on)


class _AfterTheMean:
    """A script's post-accumulate hook. FSDP calls it when the gradient is only this machine's."""

    def __init__(self, hook: Callable[[torch.Tensor], object]) -> None:
        self._hook = hook

    def __call__(self, parameter: torch.Tensor) -> None:
        if averager := _shard_averager(parameter):
            averager.put_off[id(parameter), id(self)] = functools.partial(self._hook, parameter)
        else:
            self._hook(parameter)


def _before_fsdp_reduces(group: _compat.FsdpGroup) -> None:
    for parameter in group.parameters:
        if (averager := _shard_averager(parameter)) is None:
            continue
        averager.on_arrival()
        if averager.gradients.kind == "model" and len(hooks := _compat.post_accumulate_hooks(parameter)) > 1:
            for key, hook in hooks.items():
                if hook is not _on_gradient and not isinstance(hook, _AfterTheMean):
                    hooks[key] = _AfterTheMean(hook)


def watch_fsdp() -> None:
    _compat.after_fsdp_backward(_on_fsdp_backward_end)
    _compat.after_fsdp_resets_parameter(_follow)
    _compat.before_fsdp_reduces(_before_fsdp_reduces)
