"""One exchange of gradients after another, in batches that leave during backward."""

import contextlib
import gc
import re
import threading
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from psrt.compression.rules import parse_rules
from psrt.cuda.machine import Machine
from psrt.errors import SetupError
from psrt.protocol.messages import TensorSpec
from psrt.torch._c10d.collectives import Collective
from psrt.torch._c10d.handle import Handle
from psrt.torch._lockstep.attachment import Attachment, Sent
from psrt.torch._lockstep.batches import Batch, Route, machine_for
from psrt.torch._lockstep.codec_check import CodecCheck, Sample
from psrt.torch._lockstep.earlier_passes import EarlierPasses, LeftOut
from psrt.torch._lockstep.noise import NoiseMeter, Reading
from psrt.torch._lockstep.replica_check import ReplicaCheck
from psrt.torch._lockstep.stock import Stock
from psrt.torch._replica.choice import Choice
from psrt.torch._replica.residuals import hand_over
from psrt.torch._replica.table import Table
from psrt.torch._runtime import residents, sessions
from psrt.torch._runtime.buffers import bytes_of, dtype_name, on_host, write_back
from psrt.worker.operation import Bucket, Operation, Request
from psrt.worker.resident import Resident

_WORTH_COLLECTING_BYTES = 16 << 20


class StepWatcher(Protocol):
    @property
    def times_backward_alone(self) -> bool:
        """If so, the next step's gradients stay until `await_backward` has returned."""

    def await_backward(self) -> None: ...

    def on_gradients(self, parameters: Sequence[torch.Tensor]) -> None: ...


@dataclass
class Source:
    """What an adapter knows of the wrapper from which the gradients come."""

    module: Callable[[], torch.nn.Module | None] = lambda: None
    is_dropped: Callable[[], bool] = lambda: False  # a state_dict may keep the synchronizer, but not its wrapper
    is_joined: Callable[[], bool] = lambda: False  # whether some ranks may be skipping its optimizers
    unused: Callable[[], Iterable[torch.Tensor]] | None = None  # those whose last means DDP threw away
    stock: Stock | None = None
    ignored: Container[str] = ()  # parameters that it leaves to each rank


class Listener(Protocol):
    @property
    def watcher(self) -> StepWatcher | None: ...

    def owns(self, parameter: torch.Tensor) -> bool: ...

    def before_exchange(self) -> None: ...

    def after_exchange(self) -> None: ...


class Departure(NamedTuple):
    """Of a batch."""

    request: Bucket
    route: Route
    samples: list[Sample]
    reading: Reading | None

    def read_means(self) -> None:
        """Before anything changes them. Otherwise the step's end does it."""
        for sample in self.samples:
            _ = sample.result
        if self.reading:
            self.reading.on_arrival()


class Lockstep:
    def __init__(self, table: Table, source: Source, listener: Listener) -> None:
        self.table, self.source, self._listener, self.group = table, source, listener, table.group
        siblings = table.sharding and table.sharding.siblings
        self._siblings = siblings if siblings and len(siblings.members) > 1 else None
        self._attachment = Attachment(table.kept_steps)
        self._replica_check = ReplicaCheck(table.group, table.prefix)
        self._codec_check = CodecCheck(table.group, table.prefix, table.kept_steps)
        self.noise = NoiseMeter(table)
        self.earlier_passes = EarlierPasses(table.in_name_order)
        self.left_out: LeftOut | None = None  # of the exchange that is under way, if that is lossy
        self.between_steps = threading.RLock()  # a step does not begin while another thread holds it
        self.has_stepped = self.was_lossy = self._has_joined = self._sparse_overflow = False
        self._in_step = self._is_surveyed = self._is_changing = self._has_warned_of_edits = False
        self._generation, self._earlier = table.engine.generation, weakref.WeakSet(sessions.current().wrappers.values())
        self._tensors: dict[torch.Tensor, TensorSpec] = {}
        self._batches: dict[int, Batch] = {}  # by the id of the first parameter
        self._step: dict[int, Sent] = {}  # by each parameter's id
        self._last_sent: list[Sent] = []
        self._held: list[Request] | None = None
        self._machine: Machine | None = None
        self._has_sought_machine = False
        self.machine_in_use: Machine | None = None  # in the latest step, whose end was a common point then
        self.stock_steps = 0
        self._goes_by_stock: bool | None = None
        self.may_owe = False  # a residual, which the next exchange pays

    def attach(self, optimizer: torch.optim.Optimizer | None, scaler: Any) -> None:
        self._attachment.attach(optimizer, scaler)
        self.table.use(self.vetted(self.table.choice))

    def vetted(self, choice: Choice) -> Choice:
        """Momentum belongs before the codec or after it, never both."""
        if choice.takes_momentum and self._attachment.groups():
            spec = re.sub("momentum=[^,]+", f"momentum={self._attachment.take_momentum()}", choice.rules.text)
            choice = choice._replace(rules=parse_rules(spec))
        elif not any(rule.codec.values["momentum"] for rule in choice.rules.rules):
            self._attachment.return_momentum()
        with_momentum = self._attachment.parameters_with_momentum()
        for parameter in self.table.names:
            if (codec := self.table.codec_of(parameter, choice)).values["momentum"] and parameter in with_momentum:
                raise SetupError(
                    f"{codec.spec} and the optimizer would both apply momentum to {self.table.own_name(parameter)!r}: "
                    "use SGD without momentum, or give the codec momentum=0"
                )
        return choice

    def switch(self, choice: Choice) -> None:
        """What the old codecs still owe goes out with the next exchange."""
        table = self.settle()
        before = {parameter: table.tensor(parameter) for parameter in table.names}
        self.may_owe |= self.has_stepped and table.choice.is_stateful
        table.use(choice)
        changed = {p: old for p, old in before.items() if table.tensor(p).codec != old.codec}
        table.lineages.update(changed.keys())
        self._codec_check.forget(old.name for old in changed.values())
        hand_over(table, changed)

    @property
    def is_mid_step(self) -> bool:
        """As a signal's handler or another thread may find it."""
        return self._in_step or self._is_changing

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        with self.between_steps:
            before, self._is_changing = self._is_changing, True
            try:
                yield
            finally:
                self._is_changing = before

    def settle(self) -> Table:
        """Between steps, with the last one counted if it was kept."""
        self.end_step()
        self._attachment.ledger.settle()
        self._take_back_unused()
        self._tensors.clear()
        self._batches.clear()
        return self.table

    def goes_by_stock(self) -> bool:
        """The first call of a step decides, on all ranks alike."""
        if self._goes_by_stock is None:
            self._goes_by_stock = (stock := self.source.stock) is not None and self._begin_stock_step(stock)
        return self._goes_by_stock

    def _begin_stock_step(self, stock: Stock) -> bool:
        if not stock.is_final and residents.is_capturing(stock.place):
            stock.is_final = True
            self.table.log(f"its gradients are left to {stock} from now on, since {residents.CAPTURED}")
        if stock.is_final or not stock.is_chosen:
            return stock.is_final
        with self.changing():
            self._listener.before_exchange()  # a checkpoint may bring residuals
        self.has_stepped = True
        return not self.may_owe

    def end_stock_step(self) -> None:
        self.was_lossy, self._goes_by_stock = False, None
        self.stock_steps += 1
        self.earlier_passes.after_exchange(was_lossy=False)
        self._listener.after_exchange()

    def machine(self, place: torch.device) -> Machine | None:
        """Its GPUs' collectives. Call it only at points that every rank passes in the same order."""
        if not self._has_sought_machine:
            self._machine, self._has_sought_machine = machine_for(self.group, self.table.prefix, place), True
        return self._machine

    @property
    def lacks_machine(self) -> bool:
        return self._has_sought_machine and self._machine is None

    def begin_step(self, has_joined: bool = False) -> None:
        """Before its first gradient leaves. A rank that `has_joined` takes no steps, so its weights are behind."""
        if not self._in_step:
            with self.changing():
                self._begin_step(has_joined)

    def _begin_step(self, has_joined: bool) -> None:
        if self._generation != self.group.engine.generation:  # a shard's replicas have new ranks
            self._generation = self.group.engine.generation
            self._tensors.clear()
            self._batches.clear()
        if self._earlier:
            self._collect_earlier()
        self.noise.forget()
        self._listener.before_exchange()
        self._replica_check.begin(self._weights, has_joined)
        if self.table.choice.compressor or (self.table.choice.rules.text != "none" and self.table.crosses_servers):
            self.left_out = self.earlier_passes.leave_out(self.group, self.table.prefix)
        self._in_step, self._has_joined, self.has_stepped, self.machine_in_use = True, has_joined, True, None
        self._is_surveyed = bool(self._listener.watcher and self._listener.watcher.times_backward_alone)
        self._held = [] if self._is_surveyed else None

    def submit(self, requests: Sequence[Request]) -> None:
        self.group.engine.submit(requests) if self._held is None else self._held.extend(requests)

    def release(self) -> None:
        """Once backward has made its last gradient, and before anything waits for a mean."""
        held, self._held = self._held, None
        if held:
            self._listener.watcher.await_backward() if self._listener.watcher else None
            self.group.engine.submit(held)

    def after_own_gradients(self) -> None:
        """Every rank comes here once in an exchange, before it waits for any other."""
        if self.left_out:
            self.noise.share_norms(adds_to_earlier_pass=bool(self.left_out.own))
            self.left_out.pruning.propose()

    def _collect_earlier(self) -> None:
        """A dropped wrapper is a cycle of references, and Python may not look for those for a long time."""
        known = (p for earlier in self._earlier for p in earlier.table.names if not torch.nn.parameter.is_lazy(p))
        held = sum(parameter.numel() * parameter.element_size() for parameter in known)
        self._earlier.clear()
        if held >= _WORTH_COLLECTING_BYTES:
            gc.collect()

    def _take_back_unused(self) -> None:
        """Their steps were not kept, so whatever a codec paid with them is still owed."""
        sent, self._last_sent = self._last_sent, []
        if (
            sent
            and self.source.unused
            and (names := [self.table.names[parameter] for parameter in self.source.unused()])
        ):
            self.table.kept_steps.take_back(names, [counted for _, counted in sent if counted])

    def _weights(self) -> dict[str, torch.Tensor | None]:
        return {name: p if self._listener.owns(p) else None for name, p in self.table.named().items()}

    def _before_sending(self, parameters: Sequence[torch.Tensor]) -> int:
        """Returns the first one's priority. What backward reaches last, the next forward pass needs first."""
        self.begin_step()
        if self._listener.watcher:
            self._listener.watcher.on_gradients(parameters)
        self.table.counts_steps |= self._attachment.ledger.shared
        if not self._step and self.table.counts_steps:
            if self.table.choice.takes_momentum and not self._attachment.groups():
                raise SetupError(
                    "BytePS's momentum takes the place of the optimizer's: call model.attach(optimizer) first"
                )
            self._attachment.ledger.begin(self.table.prefix)
            self._take_back_unused()
            self._attachment.read_scale()
            if self.source.is_joined() and self.table.choice.is_stateful:
                self._attachment.agree_on_scale(self.group, f"{self.table.prefix}/(loss scale)", self._has_joined)
        return len(self._step)

    def _tensor_like(self, parameter: torch.Tensor, values: torch.Tensor) -> TensorSpec:
        tensor, form = self._tensors.get(parameter), (dtype_name(values), tuple(values.shape))
        if tensor is None or tensor[1:3] != form:
            self.table.sent_as[parameter] = form
            tensor = self._tensors[parameter] = self.table.tensor(parameter)
        return tensor

    def _operation(self, parameter: torch.Tensor, values: torch.Tensor, memory: memoryview | Resident) -> Operation:
        """Averages a gradient in `memory`. `values` gives its dtype and its shape there."""
        priority, tensor = self._before_sending([parameter]), self._tensor_like(parameter, values)
        host, step = memory if isinstance(memory, memoryview) else None, self.table.kept_steps[tensor.name]
        operation = Operation(
            tensor,
            host,
            host,
            resident=None if isinstance(memory, memoryview) else memory,
            priority=priority,
            step=step,
            scale=self._attachment.scale,
            checks_finite=self.table.counts_steps,
        )
        self._step[id(parameter)] = Sent(
            operation, (self.table.kept_steps.slot(tensor.name), step) if self.table.counts_steps else None
        )
        return operation

    def batch(
        self,
        parameters: Sequence[torch.Tensor],
        buffer: torch.Tensor,
        views: Callable[[], Iterable[torch.Tensor]],
        machine: Machine | None = None,
        shapes: Iterable[torch.Size] | None = None,
    ) -> Departure:
        """Averages the gradients that lie end to end in `buffer`. `views` gives each one's form.

        DDP's buffers come again in every step. For any other, give the gradients' `shapes`.
        """
        priority, ids = self._before_sending(parameters), tuple(map(id, parameters))
        batch, form = self._batches.get(ids[0]), (buffer.dtype, buffer.numel(), ids, *(shapes or ()))
        if batch is None or batch.form != form:
            for member in ids:  # DDP has rebuilt its buckets, and an old one may hold its buffer
                self._batches.pop(member, None)
            tensors = [self._tensor_like(*pair) for pair in zip(parameters, views(), strict=True)]
            batch = self._batches[ids[0]] = Batch(form, ids, tensors, self.table.kept_steps)
        route = batch.route(self.group.engine, buffer, machine, is_reused=shapes is None)
        self.machine_in_use = machine if route.gathers else self.machine_in_use
        steps, samples = self.table.kept_steps.at(batch.slots), []
        if self.table.counts_steps and batch.is_real and self._codec_check.is_due(steps.tolist()):
            parts = route.values.split(batch.lengths)
            samples = list(filter(None, map(self._codec_check.begin, batch.specs, steps.tolist(), parts)))
        reading = self.noise.before_sending(batch, steps, route.values, self._is_surveyed)
        request = Bucket(batch.tensors, route.memory, priority, steps, self._attachment.scale, self.table.counts_steps)
        self._step.update(dict.fromkeys(ids, Sent(request, (batch.slots, steps) if self.table.counts_steps else None)))
        return Departure(request, route, samples, reading)

    def through_compressor(self, parameter: torch.Tensor, gradient: torch.Tensor) -> Collective:
        """Overwrites `gradient` with the mean, by way of the user's own compressor."""
        compressor = self.table.choice.compressor
        values, context = compressor.compress(gradient)
        if resident := residents.resident(self.group.engine, values, values, {"none"}):
            collective = Collective([self._operation(parameter, values, resident)], lambda: None)
        elif values.is_floating_point() or values.is_complex():
            host = on_host(values)
            collective = Collective(
                [self._operation(parameter, host, bytes_of(host))], lambda: write_back(host, values)
            )
        else:
            collective = self.group.reduce(self.table.names[parameter], values, values, "mean")
            self._step[id(parameter)] = Sent(collective.operations[0])

        def deliver() -> None:
            collective.deliver()
            gradient.detach().copy_(compressor.decompress(values, context).view_as(gradient))

        return Collective(collective.operations, deliver)

    def average_sparse(self, parameter: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        """Blocks."""
        self.begin_step()
        total, ranks = self.group.sum_sparse(self.table.names[parameter], gradient)
        self._sparse_overflow |= self.table.counts_steps and not total.values().isfinite().all()
        return total / ranks

    def end_step(self) -> None:
        """Waits for the step's results. A loss scaler skips a step with any overflow, so codecs forget it too."""
        with self.changing():
            self._end_step()

    def _end_step(self) -> None:
        self.release()
        if self._in_step:  # a checkpoint also gets here, perhaps in the middle of a step that torch carries
            self._goes_by_stock = None
        sent, self._step = list(dict(zip(map(id, self._step.values()), self._step.values(), strict=True)).values()), {}
        left_out, self.left_out, self._in_step = self.left_out, None, False
        self.group.engine.wait([request for request, _ in sent])
        if left_out and left_out.differed and not (self._has_warned_of_edits or self.source.is_joined()):
            self._has_warned_of_edits = True
            self.table.log(
                "what earlier passes left in .grad differs between ranks, so that part travels without compression"
            )
        if sent:
            self.was_lossy = left_out is not None
            self.earlier_passes.after_exchange(self.was_lossy)
            residents.after_step()
            vote = self._overflow_vote(sent)
            if self.may_owe:  # a step that overflows pays nothing
                self.may_owe = bool(vote.wait()[0]) if vote else not all(request.finite for request, _ in sent)
            self._attachment.ledger.finish(self.table.prefix, sent, self._sparse_overflow, vote)
            self._sparse_overflow = False
            self._last_sent = sent if self.source.unused and self.table.counts_steps else []
            self.noise.after_exchange()
            self._codec_check.end(self._attachment.scale, is_valid=not self._has_joined)
            self._listener.after_exchange()
        self._replica_check.end()

    def _overflow_vote(self, sent: list[Sent]) -> Handle[list[int]] | None:
        """A loss scaler skips the step on every shard if one of them has overflowed."""
        if not (self._siblings and self.table.counts_steps):
            return None
        overflowed = not all(request.finite for request, _ in sent)
        return self._siblings.vote(f"{self.table.holders_prefix}/(overflow){self._siblings.series}", [overflowed])
