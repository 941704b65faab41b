"""Averages an optimizer's gradients during backward.

Gradients leave in batches as they are ready. When backward ends, the ranks compare what each parameter went through,
and settle what that early start could not know: gradients that some ranks lack, or that grew after they left.
"""

import contextlib
import enum
import functools
import gc
import itertools
import weakref
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

import torch

from psrt.torch import _compat
from psrt.torch._c10d.handle import Handle
from psrt.torch._gradients.batches import fills_machine
from psrt.torch._gradients.gradients import Gradients, owner_of
from psrt.torch._optim import passes
from psrt.torch._optim.keeper import Keeper
from psrt.torch._optim.outbox import Means, Outbox, arrived
from psrt.torch._optim.roll_call import RollCall
from psrt.torch._runtime import residents, sessions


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
        hook = _on_reduced_shard if averager.is_fsdps else _on_gradient
        self.handles = [parameter.requires_grad_(True).register_post_accumulate_grad_hook(hook)]
        if averager.gradients.kind == "optimizer":  # FSDP calls no such hook
            before = weakref.WeakMethod(averager.on_arrival)
            self.handles.append(
                parameter.register_hook(torch.compiler.disable(lambda _: (call := before()) and call()))
            )
        parameter.requires_grad_(not frozen)


@_compat.untraced
def _on_gradient(parameter: torch.Tensor) -> None:
    if hooks := _Hooks.of(parameter):
        # The script's own hooks may yet edit the gradient.
        hooks.averager.on_gradients([parameter], are_final=len(_compat.post_accumulate_hooks(parameter)) == 1)


class _Reduced:
    """The shards of the group that FSDP is at, and the stream on which it writes their gradients."""

    def __init__(self) -> None:
        self.parameters: list[torch.Tensor] = []
        self.stream: torch.cuda.Stream | None = None


_reduced = _Reduced()


def _on_reduced_shard(parameter: torch.Tensor) -> None:
    if not _reduced.parameters and parameter.is_cuda:
        _reduced.stream = torch.cuda.current_stream(parameter.device)
    _reduced.parameters.append(parameter)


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
        self._went_by_stock = False
        self._uses: dict[torch.Tensor, _Use] = {}
        self._held: dict[torch.Tensor, weakref.ref[torch.Tensor]] = {}
        self.outbox = Outbox(gradients)
        self.roll_call: RollCall | None = None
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
        is_replaced = new is not old and self.is_fsdps  # an optimizer goes on holding the old one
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

    def on_gradients(self, parameters: Sequence[torch.Tensor], are_final: bool = True) -> None:
        """One, or those of a group of FSDP's, which have one owner."""
        if not self._owns(parameters[0]):
            return
        with passes.lock:
            last_pass, self._last_pass = self._last_pass, _compat.backward_pass_number()
            is_first, place = self not in passes.reached or last_pass != self._last_pass, parameters[0].device
            if self._passes and is_first and self._was_cleared():
                self.forget_passes()
            passes.on_gradient(self)
            self._went_by_stock = self.gradients.goes_by_stock()
            if self._went_by_stock:
                return
            if place.type == "cuda":
                self.outbox.streams.add(torch.cuda.current_stream(place))
            self._send_if_full()
            self._note(parameters)
            if are_final or self.outbox.is_eager:
                self._send_if_full()

    def _note(self, parameters: Sequence[torch.Tensor]) -> None:
        may_leave = self._passes + 1 >= self.passes_per_step and self.gradients.loaded is None
        sent, uses, late, add = self.outbox.sent, self._uses, self._grows_late, self.outbox.add
        for parameter in parameters:
            if parameter in sent:
                uses[parameter] = _Use.GREW
                late.add(parameter)
            elif (gradient := parameter.grad) is not None:
                use = uses[parameter] = _use_of(gradient)
                if may_leave and use is _Use.DENSE and not (late and parameter in late):
                    add(parameter, gradient)

    def _send_if_full(self) -> None:
        if self.outbox.is_full:
            ready = self.outbox.take_ready()
            if not (self._place.type == residents.DEVICE_TYPE and self._needs_roll_call):
                self.before_sending()
                self.outbox.send(ready)

    @property
    def _place(self) -> torch.device:
        """One for the whole model, so that all its gradients wait for the roll call or none does."""
        return self.gradients.in_name_order()[0].device

    @property
    def _needs_roll_call(self) -> bool:
        """Whether the machine may have several GPUs that can reduce among themselves."""
        gradients = self.gradients
        is_ruled_out = gradients.lacks_machine or self.outbox.is_eager or gradients.choice.compressor
        return not is_ruled_out and fills_machine(gradients.group)

    @property
    def is_fsdps(self) -> bool:
        return self.gradients.kind == "model" and bool(self.gradients.shard)

    def _was_cleared(self) -> bool:
        """Whether the gradients of the passes so far are gone, as after a model's own `zero_grad()`."""
        is_gone = (parameter.grad is None or parameter.grad is not held() for parameter, held in self._held.items())
        return bool(self._held) and not torch.is_grad_enabled() and all(is_gone)

    @property
    def has_passes(self) -> bool:
        """Whether gradients have added up locally and not yet travelled."""
        return self._passes > 0

    def count_pass(self) -> bool:
        """Whether the gradients are due."""
        if self._went_by_stock:
            self._went_by_stock = False
            self.gradients.end_stock_step()
            return False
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

    def begin_exchange(self, beside: list[int], occasion: object) -> None:
        """`beside` tells the other ranks which exchanges this one waits for meanwhile."""
        gradients = self.gradients
        self.before_sending()
        # DDP's Python reducer says nothing of the passes under no_sync().
        if gradients.kind == "model" and len(self._uses) < len(gradients.names):
            self.use_all_gradients()
        sessions.current().next_number(f"{gradients.prefix} exchanges")
        self.outbox.follow_streams()  # FSDP itself does not under set_is_last_backward(False)
        self.outbox.streams.clear()
        own_uses = map(self._uses.get, gradients.in_name_order(), itertools.repeat(_Use.NONE))
        uses = [*beside, self._has_lost_pass, *own_uses]
        self._consensus = gradients.group.vote(f"{gradients.prefix}/(parameters in use)", uses, label=self.label())
        gradients.begin_step()
        gradients.release()
        self.roll_call = (
            RollCall(gradients, occasion, set(self._unsent()), self.label()) if self._needs_roll_call else None
        )

    def _unsent(self) -> list[torch.Tensor]:
        unsent = set(self._uses).difference(self.outbox.sent)
        return [p for p, use in self._uses.items() if use is _Use.DENSE and p in unsent] if unsent else []

    def send_own(self, is_common_point: bool) -> None:
        """Whatever this rank or its machine has, so that it does not wait for the other machines' vote."""
        self.outbox.take_ready()
        call, self.roll_call, gradients = self.roll_call, None, self.gradients
        if call and is_common_point and (machine := gradients.machine(self._place)):
            self.outbox.send_in_batches(call.unsent_on_any, machine)
        else:
            self.outbox.send_in_batches(self._unsent())

    def finish_sending(self) -> Means:
        assert self._consensus is not None
        tally = self._consensus.wait()
        any_lost_pass, *uses = tally[passes.SLOTS :]
        passes.note_awaited(tally[: passes.SLOTS])
        outbox, used = self.outbox, zip(self.gradients.in_name_order(), uses, strict=True)
        if max(uses, default=0) > _Use.DENSE or sum(uses) != len(outbox.sent):
            self._send_the_rest(list(used))
        means, outbox.sent, self._uses = outbox.sent, {}, {}
        self._passes, self._held, self.exchanged, self._has_lost_pass = 0, {}, True, False
        return self._without_lost(means) if any_lost_pass else means

    def _send_the_rest(self, used: list[tuple[torch.Tensor, int]]) -> None:
        outbox = self.outbox
        outbox.send_in_batches([p for p, use in used if use and use != _Use.SPARSE and p not in outbox.sent])
        outbox.send_in_batches(grown := [parameter for parameter, use in used if use == _Use.GREW])
        self._grows_late.update(grown)
        for parameter in (parameter for parameter, use in used if use == _Use.SPARSE):
            gradient = parameter.grad if parameter.grad is not None else no_rows(parameter)
            mean = self.gradients.average_sparse(parameter, gradient)
            outbox.sent[parameter] = self.gradients.group.start([], {parameter: mean})

    def _without_lost(self, means: Means) -> Means:
        """A parameter that only a failed pass reached has no gradient, which is not the same as zeros."""
        self._grows_late.clear()
        parameters, name = self.gradients.in_name_order(), f"{self.gradients.prefix}/(gradients left)"
        left = self.gradients.group.vote(name, [parameter.grad is not None for parameter in parameters]).wait()
        return {parameter: means[parameter] for parameter in itertools.compress(parameters, left) if parameter in means}

    def store(self, means: Means) -> None:
        """Waits for the means, and makes them the parameters' gradients."""
        results, targets, sources = arrived(means), [], []
        self.gradients.end_step()
        for parameter, mean in results.items():
            if (gradient := parameter.grad) is None or mean.is_sparse:
                parameter.grad = in_layout_of(parameter, mean)
            else:
                targets.append(_compat.local_part(gradient))
                sources.append(mean)
        _compat.copy_each(sources, targets)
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
        self.outbox.take_ready()
        if self.outbox.sent:
            self.distrust_sent()

    def distrust_sent(self) -> None:
        """What a failed pass has sent may have been cleared since."""
        self._uses.update(dict.fromkeys(self.outbox.sent, _Use.GREW))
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
        if (averager := _shard_averager(parameter)) and not averager.gradients.goes_by_stock():
            averager.put_off[id(parameter), id(self)] = functools.partial(self._hook, parameter)
        else:
            self._hook(parameter)


def _shard_averagers(parameters: Sequence[torch.Tensor]) -> list[Averager]:
    if parameters and (first := _shard_averager(parameters[0])) and first.is_fsdps:  # which has whole groups
        return [first]
    owners = filter(None, dict.fromkeys(map(owner_of, parameters)))
    return [cast(Averager, owner.accumulation) for owner in owners if owner.shard and owner.accumulation]


def _before_fsdp_reduces(group: _compat.FsdpGroup) -> None:
    _reduced.parameters, _reduced.stream = [], None
    for averager in _shard_averagers(parameters := group.parameters):
        averager.on_arrival()
        for hooks in map(_compat.post_accumulate_hooks, parameters if averager.is_fsdps else ()):
            for key, hook in hooks.items() if len(hooks) > 1 else ():
                if hook is not _on_reduced_shard and not isinstance(hook, _AfterTheMean):
                    hooks[key] = _AfterTheMean(hook)


@_compat.untraced
def _after_fsdp_reduces() -> None:
    """The gradients are ready only on FSDP's stream, and backward's must not wait for that."""
    parameters, _reduced.parameters = _reduced.parameters, []
    if parameters and (hooks := _Hooks.of(parameters[0])):
        with torch.cuda.stream(_reduced.stream) if _reduced.stream else contextlib.nullcontext():
            hooks.averager.on_gradients(parameters)


def watch_fsdp() -> None:
    _compat.after_fsdp_backward(_on_fsdp_backward_end)
    _compat.after_fsdp_resets_parameter(_follow)
    _compat.before_fsdp_reduces(_before_fsdp_reduces)
    _compat.after_fsdp_reduces(_after_fsdp_reduces)
