"""Averages an optimizer's gradients during backward.

Gradients leave in batches as they are ready. When backward ends, the ranks compare what each parameter went through,
and settle what that early start could not know: gradients that some ranks lack, or that grew after they left.
"""

import enum
import itertools
import weakref
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from psrt.torch import _compat
from psrt.torch._autograd.outbox import Means, Outbox, arrived
from psrt.torch._autograd.roll_call import RollCall
from psrt.torch._c10d.handle import Handle
from psrt.torch._lockstep.batches import fills_machine
from psrt.torch._patches import compiled_backward
from psrt.torch._runtime import residents, sessions
from psrt.torch._runtime.buffers import in_layout_of
from psrt.torch._synchronizer.synchronizer import Route, Synchronizer

SLOTS = 16  # in a vote, for the exchanges of one backward pass


class _Use(enum.IntEnum):
    """The highest over all ranks decides."""

    NONE = 0
    DENSE = 1
    GREW = 2
    SPARSE = 3


def _use_of(gradient: torch.Tensor) -> _Use:
    return _Use.SPARSE if gradient.is_sparse else _Use.DENSE


class Averager:
    def __init__(self, synchronizer: Synchronizer, passes_per_step: int) -> None:
        self.synchronizer, self.passes_per_step, synchronizer.averager = synchronizer, passes_per_step, self
        self.table, self.lockstep = synchronizer.table, synchronizer.lockstep
        self.stand_aside: Callable[[], None] = lambda: None
        self.before_accumulating: Callable[[], None] = lambda: None
        self.before_sending: Callable[[], None] = lambda: None
        self.on_sent: Callable[[Means], None] = self.store
        self.exchanged = False
        self._passes, self._last_pass = 0, -1
        self._has_lost_pass = False  # so gradients that have left may no longer exist
        self._route = Route.SERVERS
        self._uses: dict[torch.Tensor, _Use] = {}
        self._held: dict[torch.Tensor, weakref.ref[torch.Tensor]] = {}
        self.outbox = Outbox(self.lockstep)
        self.roll_call: RollCall | None = None
        self.put_off: dict[tuple[int, int], Callable[[], object]] = {}  # the script's hooks, until the means arrive
        self._grows_late: set[torch.Tensor] = set()
        self._consensus: Handle[list[int]] | None = None
        self.awaited: list[int] = []  # the exchanges in which other ranks wait
        self._label = 0, ""
        compiled_backward.run_callbacks()

    def on_arrival(self) -> None:
        """Before backward adds to a gradient."""
        self.before_accumulating()
        self.lockstep.earlier_passes.before_pass()

    def on_gradients(self, parameters: Sequence[torch.Tensor], are_final: bool, is_first: bool) -> None:
        """One, or those of a group of FSDP's. It `is_first` if no pass that has yet to end has reached this."""
        last_pass, self._last_pass = self._last_pass, _compat.backward_pass_number()
        if self._passes and (is_first or last_pass != self._last_pass) and self._was_cleared():
            self.forget_passes()
        self._route, place = self.synchronizer.route(), parameters[0].device
        if self._route is Route.SERVERS:
            if place.type == "cuda":
                self.outbox.streams.add(torch.cuda.current_stream(place))
            self._send_if_full()
            self._note(parameters)
            if are_final or self.outbox.is_eager:
                self._send_if_full()

    def _note(self, parameters: Sequence[torch.Tensor]) -> None:
        may_leave = self._passes + 1 >= self.passes_per_step and self.synchronizer.loaded is None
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
        return self.table.in_name_order()[0].device

    @property
    def _needs_roll_call(self) -> bool:
        """Whether the machine may have several GPUs that can reduce among themselves."""
        is_ruled_out = self.lockstep.lacks_machine or self.outbox.is_eager or self.table.choice.compressor
        return not is_ruled_out and fills_machine(self.table.group)

    @property
    def is_fsdps(self) -> bool:
        return self.table.is_model and bool(self.table.shard)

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
        route, self._route = self._route, Route.SERVERS
        if route is Route.STOCK:
            self.lockstep.end_stock_step()
        if route is not Route.SERVERS:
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
        parameters = self.table.in_name_order()
        if self._label[0] != len(parameters):
            checksum = zlib.crc32(ascii([self.table.own_name(p) for p in parameters]).encode())
            self._label = len(parameters), f"{len(parameters)} parameters whose names have the checksum {checksum:08x}"
        return f"{self._label[1]} of {self.table.shard}" if self.table.shard else self._label[1]

    def next_exchange(self) -> int:
        """A checksum of its wrapper's name, and its own number. Both are the same on all ranks."""
        prefix = self.table.prefix
        return (zlib.crc32(prefix.encode()) + 1 << 30) + sessions.current().counters[f"{prefix} exchanges"] % (1 << 30)

    def begin_exchange(self, beside: list[int], occasion: object) -> None:
        """`beside` tells the other ranks which exchanges this one waits for meanwhile."""
        table = self.table
        self.before_sending()
        # DDP's Python reducer says nothing of the passes under no_sync().
        if table.is_model and len(self._uses) < len(table.names):
            self.use_all_gradients()
        sessions.current().next_number(f"{table.prefix} exchanges")
        self.outbox.follow_streams()  # FSDP itself does not under set_is_last_backward(False)
        self.outbox.streams.clear()
        own_uses = map(self._uses.get, table.in_name_order(), itertools.repeat(_Use.NONE))
        uses = [*beside, self._has_lost_pass, *own_uses]
        self._consensus = table.group.vote(f"{table.prefix}/(parameters in use)", uses, label=self.label())
        self.synchronizer.open_ballot()
        self.lockstep.begin_step()
        self.lockstep.release()
        self.roll_call = RollCall(table, occasion, set(self._unsent()), self.label()) if self._needs_roll_call else None

    def _unsent(self) -> list[torch.Tensor]:
        unsent = set(self._uses).difference(self.outbox.sent)
        return [p for p, use in self._uses.items() if use is _Use.DENSE and p in unsent] if unsent else []

    def send_own(self, is_common_point: bool) -> None:
        """Whatever this rank or its machine has, so that it does not wait for the other machines' vote."""
        self.outbox.take_ready()
        call, self.roll_call = self.roll_call, None
        if call and is_common_point and (machine := self.lockstep.machine(self._place)):
            self.outbox.send_in_batches(call.unsent_on_any, machine)
        else:
            self.outbox.send_in_batches(self._unsent())
        self.lockstep.after_own_gradients()

    def finish_sending(self) -> Means:
        assert self._consensus is not None
        tally = self._consensus.wait()
        any_lost_pass, *uses = tally[SLOTS:]
        self.awaited = tally[:SLOTS]
        outbox, used = self.outbox, zip(self.table.in_name_order(), uses, strict=True)
        if max(uses, default=0) > _Use.DENSE or sum(uses) != len(outbox.sent):
            self._send_the_rest(list(used))
        if self.lockstep.left_out:
            self.lockstep.left_out.pruning.agree()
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
            mean = self.lockstep.average_sparse(parameter, gradient)
            outbox.sent[parameter] = self.table.group.start([], {parameter: mean})

    def _without_lost(self, means: Means) -> Means:
        """A parameter that only a failed pass reached has no gradient, which is not the same as zeros."""
        self._grows_late.clear()
        parameters, name = self.table.in_name_order(), f"{self.table.prefix}/(gradients left)"
        left = self.table.group.vote(name, [parameter.grad is not None for parameter in parameters]).wait()
        return {parameter: means[parameter] for parameter in itertools.compress(parameters, left) if parameter in means}

    def store(self, means: Means) -> None:
        """Waits for the means, and makes them the parameters' gradients."""
        results, targets, sources = arrived(means), [], []
        self.lockstep.end_step()
        for parameter, mean in results.items():
            if (gradient := parameter.grad) is None or mean.is_sparse:
                parameter.grad = in_layout_of(parameter, mean)
            else:
                targets.append(_compat.local_part(gradient))
                sources.append(mean)
        _compat.copy_each(sources, targets)
        self.synchronizer.close_ballot()
        hooks, self.put_off = self.put_off, {}
        with torch.no_grad():
            for hook in hooks.values():
                hook()

    @property
    def is_synchronized(self) -> bool:
        is_idle = not self.synchronizer.in_lockstep or not any(map(self.synchronizer.owns, self.table.names))
        return is_idle or (self.exchanged and not self.has_passes)

    def use_all_gradients(self) -> None:
        self.before_sending()
        for parameter in filter(self.synchronizer.owns, self.table.names):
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
        uses = {self.table.own_name(parameter): int(use) for parameter, use in self._uses.items()}
        return {"passes": self._passes, "exchanged": self.exchanged, "uses": uses}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._passes, self.exchanged = state["passes"], state["exchanged"]
        named = {self.table.own_name(parameter): parameter for parameter in self.table.names}
        self._uses = {named[name]: _Use(use) for name, use in state["uses"].items()}


def no_rows(parameter: torch.Tensor) -> torch.Tensor:
    indices = torch.empty((1, 0), dtype=torch.int64, device=parameter.device)
    values = parameter.new_empty((0, *parameter.shape[1:]))
    return torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=True)
