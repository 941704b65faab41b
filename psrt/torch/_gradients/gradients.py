"""One model's gradients: their names, codecs and priorities, and which steps were kept."""

import contextlib
import gc
import itertools
import math
import re
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from psrt.compression.codec import Codec
from psrt.compression.rules import applied_spec, parse_rules
from psrt.compression.state import Snapshot
from psrt.cuda.machine import Machine
from psrt.errors import SetupError
from psrt.log import logger
from psrt.protocol.messages import Release, TensorSpec
from psrt.torch import _compat
from psrt.torch._c10d.collectives import Group, Plan
from psrt.torch._c10d.handle import Handle
from psrt.torch._codecs.choice import Choice
from psrt.torch._gradients.attachment import Attachment, Sent
from psrt.torch._gradients.batches import Batch, Route, machine_for
from psrt.torch._gradients.codec_check import CodecCheck, Sample
from psrt.torch._gradients.earlier_passes import EarlierPasses, LeftOut
from psrt.torch._gradients.replica_check import ReplicaCheck
from psrt.torch._gradients.stock import Stock
from psrt.torch._runtime import residents, sessions
from psrt.torch._runtime.buffers import bytes_of, dtype_name, in_memory_order, on_host, write_back
from psrt.torch._sharded.replicas import Shard
from psrt.worker.operation import Bucket, Operation, Request
from psrt.worker.resident import Resident

_WORTH_COLLECTING_BYTES = 16 << 20

# By parameter id: who averages its gradient. Two that did so at once would read each other's half-written results.
_owners: "weakref.WeakValueDictionary[int, Gradients]" = weakref.WeakValueDictionary()


def owner_of(parameter: torch.Tensor) -> "Gradients | None":
    owner = _owners.get(id(parameter))
    return None if owner is None or owner.is_dropped() else owner


def disown(parameter: torch.Tensor) -> None:
    _owners.pop(id(parameter), None)


def _release(group: Group, prefix: str) -> None:
    group.engine.releases.add(Release(prefix, tuple(group.ranks)))
    group.engine.meter.set_codec_samples(prefix, [], {})


class StepWatcher(Protocol):
    @property
    def times_backward_alone(self) -> bool:
        """If so, the next step's gradients stay until `await_backward` has returned."""

    def await_backward(self) -> None: ...

    def on_gradients(self, parameters: Sequence[torch.Tensor]) -> None: ...

    def on_step(self) -> None: ...


class Accumulation(Protocol):
    """How far a step of several backward passes has come."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class Departure(NamedTuple):
    """Of a batch."""

    request: Bucket
    route: Route
    samples: list[Sample]  # read their results before anything changes the means, or else the step's end does


class Gradients:
    _serials = itertools.count()

    def __init__(
        self,
        group: Group,
        kind: str,
        choice: Choice,
        in_lockstep: bool = True,
        shard: Shard | None = None,
        series: str = "",
    ) -> None:
        """`kind` is "model" or "optimizer". Each is numbered in the order of construction, within its `series`."""
        session = sessions.current()
        self.group, self.kind, self.choice = group, kind, choice
        self.number = session.next_number(f"({group.series}{series}) {kind}")
        self.prefix = f"{kind} {self.number}{group.series}{series}"
        self.sharding, self.shard = shard, shard.label if shard else ""
        self._siblings = shard.siblings if shard and len(shard.siblings.members) > 1 else None
        # The ranks that hold any part of the model, and what their common names start with.
        self.holders, self.holders_prefix = shard.holders if shard else group, self.prefix
        if shard:
            series = self.holders.series
            self.holders_prefix = f"sharded {kind} {session.next_number(f'(shards{series}) {kind}')}{series}"
        self.serial = next(self._serials)
        self.names: dict[torch.Tensor, str] = {}
        self.kept_steps = session.kept_steps
        self.lineages: Counter[torch.Tensor] = Counter()  # how often the servers' state for each was taken or replaced
        self.sent_as: dict[torch.Tensor, tuple[str, tuple[int, ...]]] = {}  # dtype, and shape in memory order
        self._attachment = Attachment(session.kept_steps)
        self._tensors: dict[torch.Tensor, TensorSpec] = {}
        self._generation = group.engine.generation
        # Where members change, a newcomer cannot know whether a codec was ever used.
        self._counts_steps = choice.rules.text != "none" or bool(group.engine.config.min_workers)
        self.may_have_state = self._counts_steps or bool(choice.goal)  # the same on all ranks
        self._sparse_overflow = False
        self._earlier = weakref.WeakSet(session.wrappers.values())
        session.wrappers[self.prefix], session.has_wrapped = self, True
        weakref.finalize(self, _release, group, self.prefix).atexit = False
        self._replica_check = ReplicaCheck(group, self.prefix) if in_lockstep else None
        self.codec_check = CodecCheck(group, self.prefix, session.kept_steps, in_lockstep)
        self._has_joined = False
        self._in_name_order: list[torch.Tensor] = []
        self._in_step = self._is_changing = self._has_warned_of_edits = False
        self.between_steps = threading.RLock()  # a step does not begin while another thread holds it
        self.earlier_passes = EarlierPasses(self.in_name_order)
        self.left_out: LeftOut | None = None  # of the exchange that is under way, if that is lossy
        self.has_stepped = self.was_lossy = False
        self._batches: dict[int, Batch] = {}  # by the id of the first parameter
        self._step: dict[int, Sent] = {}  # by each parameter's id
        self._held: list[Request] | None = None
        self._machine: Machine | None = None
        self._has_sought_machine = False
        self.machine_in_use: Machine | None = None  # in the latest step, whose end was a common point then
        self.stock: Stock | None = None
        self.stock_steps = 0
        self._goes_by_stock: bool | None = None
        self._may_owe = False  # a residual, which the next exchange pays
        self.op = "mean"  # or "sum", where the number of ranks in a round is known only afterwards
        self.auto: StepWatcher | None = None
        self.unused: Callable[[], Iterable[torch.Tensor]] | None = None  # those whose last means DDP threw away
        self._last_sent: list[Sent] = []
        self.module: Callable[[], torch.nn.Module | None] = lambda: None  # a model's
        self.is_dropped: Callable[[], bool] = lambda: False  # a state_dict may keep this, but not its wrapper
        self.is_joined: Callable[[], bool] = lambda: False  # whether some ranks may be skipping its optimizers
        self.accumulation: Accumulation | None = None
        self.loaded: Mapping[str, Any] | None = None  # codec state from a state_dict, which other ranks may lack
        self.before_step: Callable[[], None] = lambda: None
        self.before_suspending: Callable[[], None] = lambda: None
        self.after_step: list[Callable[[Gradients], None]] = []

    def add(self, named_parameters: Iterable[tuple[str, torch.Tensor]]) -> None:
        for name, parameter in named_parameters:
            self.names.setdefault(parameter, f"{self.prefix}/{name}")

    def replace(self, old: torch.Tensor, new: torch.Tensor) -> None:
        self.names = {new if parameter is old else parameter: name for parameter, name in self.names.items()}
        self.lineages[new], self._in_name_order = self.lineages.pop(old, 0), []
        if old in self.sent_as:
            self.sent_as[new] = self.sent_as.pop(old)
        disown(old)
        self.claim([new])

    def claim(self, parameters: Iterable[torch.Tensor]) -> None:
        _owners.update((id(parameter), self) for parameter in parameters)

    def in_name_order(self) -> list[torch.Tensor]:
        """The one order that all ranks share."""
        if len(self._in_name_order) != len(self.names):
            self._in_name_order = sorted(self.names, key=self.names.__getitem__)
        return self._in_name_order

    def state_key(self, key: str) -> str:
        """A distributed checkpoint keeps one rank's value for each key."""
        return f"{key} of {self.shard}" if self.shard else key

    def own_name(self, parameter: torch.Tensor) -> str:
        return self.names[parameter].removeprefix(f"{self.prefix}/")

    def codec_of(self, parameter: torch.Tensor, choice: Choice | None = None) -> Codec:
        return (choice or self.choice).rules.codec_for(self.own_name(parameter), parameter.numel())

    @property
    def crosses_servers(self) -> bool:
        engine, ranks = self.group.engine, self.group.ranks
        return engine.config.uses_servers and (not ranks or len(engine.topology.machines_of(ranks)) > 1)

    @property
    def min_bytes(self) -> int:
        config = self.group.engine.config
        return config.min_compress_bytes if config.fixes_min_compress_bytes else self.choice.min_bytes

    def _usual_shape(self, parameter: torch.Tensor) -> tuple[int, ...]:
        """DDP's buckets hold a gradient in its parameter's memory order, if that has no gaps."""
        if self.shard:
            return tuple(_compat.local_part(parameter).shape)
        ordered = in_memory_order(parameter)
        return tuple((ordered if self.kind == "model" and ordered.is_contiguous() else parameter).shape)

    def tensor(self, parameter: torch.Tensor) -> TensorSpec:
        """How the gradient travels."""
        dtype, shape = self.sent_as.get(parameter) or (dtype_name(parameter), self._usual_shape(parameter))
        config, lineage = self.group.engine.config, self.lineages[parameter]
        least = self.min_bytes if config.uses_servers and parameter.dim() > 1 else math.inf
        # A shard is compressed if its whole parameter would be.
        length = parameter.numel() if self.shard and all(shape) else math.prod(shape)
        spec = applied_spec(self.codec_of(parameter), dtype, length, least)
        return TensorSpec(
            self.names[parameter], dtype, shape, self.op, spec, self.group.ranks, f"state {lineage}" if lineage else ""
        )

    def snapshot(self, parameter: torch.Tensor) -> Snapshot:
        """This rank's codec state, as the next step will find it."""
        return self.group.engine.states.kept(self.names[parameter], self.kept_steps[self.names[parameter]])

    def attach(self, optimizer: torch.optim.Optimizer | None, scaler: Any) -> None:
        self._attachment.attach(optimizer, scaler)
        self.use(self.vetted(self.choice))

    def vetted(self, choice: Choice) -> Choice:
        """Momentum belongs before the codec or after it, never both."""
        if choice.takes_momentum and self._attachment.groups():
            spec = re.sub("momentum=[^,]+", f"momentum={self._attachment.take_momentum()}", choice.rules.text)
            choice = choice._replace(rules=parse_rules(spec))
        elif not any(rule.codec.values["momentum"] for rule in choice.rules.rules):
            self._attachment.return_momentum()
        with_momentum = self._attachment.parameters_with_momentum()
        for parameter in self.names:
            if (codec := self.codec_of(parameter, choice)).values["momentum"] and parameter in with_momentum:
                raise SetupError(
                    f"{codec.spec} and the optimizer would both apply momentum to {self.own_name(parameter)!r}: "
                    "use SGD without momentum, or give the codec momentum=0"
                )
        return choice

    def use(self, choice: Choice) -> None:
        self._may_owe |= self.has_stepped and any(rule.codec.stateful for rule in self.choice.rules.rules)
        self.choice = choice
        self._counts_steps |= choice.rules.text != "none"
        self.may_have_state |= choice.rules.text != "none" or bool(choice.goal)

    def expect_state(self) -> None:
        """A residual may outlive its codec, and is paid again and again unless steps are counted."""
        self._counts_steps = self.may_have_state = self._may_owe = True

    @property
    def is_mid_step(self) -> bool:
        """As a signal's handler or another thread may find it."""
        return self._in_step or self._is_changing

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        with self.between_steps:
            before, self._is_changing = self._is_changing, True
            try:
                yield
            finally:
                self._is_changing = before

    def settled(self) -> "Gradients":
        """Between steps, with the last one counted if it was kept."""
        self.end_step()
        self._attachment.ledger.settle()
        self._take_back_unused()
        self._tensors.clear()
        self._batches.clear()
        return self

    def goes_by_stock(self) -> bool:
        """The first call of a step decides, on all ranks alike."""
        if self._goes_by_stock is None:
            self._goes_by_stock = self.stock is not None and self._begin_stock_step(self.stock)
        return self._goes_by_stock

    def _begin_stock_step(self, stock: Stock) -> bool:
        if not stock.is_final and residents.is_capturing(stock.place):
            stock.is_final, self.auto = True, None
            self.log(f"its gradients are left to {stock} from now on, since {residents.CAPTURED}")
        if stock.is_final or not stock.is_chosen:
            return stock.is_final
        with self._changing():
            self.before_step()  # a checkpoint may bring residuals
        self.has_stepped = True
        return not self._may_owe

    def end_stock_step(self) -> None:
        self.was_lossy, self._goes_by_stock = False, None
        self.stock_steps += 1
        self.earlier_passes.after_exchange(was_lossy=False)
        self._count_step()

    def _count_step(self) -> None:
        self.group.engine.count_step()
        for callback in self.after_step:
            callback(self)
        if self.auto:
            self.auto.on_step()

    def machine(self, place: torch.device) -> Machine | None:
        """Its GPUs' collectives. Call it only at points that every rank passes in the same order."""
        if not self._has_sought_machine:
            self._machine, self._has_sought_machine = machine_for(self.group, self.prefix, place), True
        return self._machine

    @property
    def lacks_machine(self) -> bool:
        return self._has_sought_machine and self._machine is None

    def begin_step(self, has_joined: bool = False) -> None:
        """Before its first gradient leaves. A rank that `has_joined` takes no steps, so its weights are behind."""
        if not self._in_step:
            with self._changing():
                self._begin_step(has_joined)

    def _begin_step(self, has_joined: bool) -> None:
        if self._generation != self.group.engine.generation:  # a shard's replicas have new ranks
            self._generation = self.group.engine.generation
            self._tensors.clear()
            self._batches.clear()
        if self._earlier:
            self._collect_earlier()
        if self._replica_check:
            self.before_step()
            self._replica_check.begin(self._weights, has_joined)
            if self.choice.compressor or (self.choice.rules.text != "none" and self.crosses_servers):
                self.left_out = self.earlier_passes.leave_out(self.group, self.prefix)
        self._in_step, self._has_joined, self.has_stepped, self.machine_in_use = True, has_joined, True, None
        self._held = [] if self.auto and self.auto.times_backward_alone else None

    def submit(self, requests: Sequence[Request]) -> None:
        self.group.engine.submit(requests) if self._held is None else self._held.extend(requests)

    def release(self) -> None:
        """Once backward has made its last gradient, and before anything waits for a mean."""
        held, self._held = self._held, None
        if held:
            self.auto.await_backward() if self.auto else None
            self.group.engine.submit(held)

    def _collect_earlier(self) -> None:
        """A dropped wrapper is a cycle of references, and Python may not look for those for a long time."""
        known = (p for earlier in self._earlier for p in earlier.names if not torch.nn.parameter.is_lazy(p))
        held = sum(parameter.numel() * parameter.element_size() for parameter in known)
        self._earlier.clear()
        if held >= _WORTH_COLLECTING_BYTES:
            gc.collect()

    def _take_back_unused(self) -> None:
        """Their steps were not kept, so whatever a codec paid with them is still owed."""
        sent, self._last_sent = self._last_sent, []
        if sent and self.unused and (names := [self.names[parameter] for parameter in self.unused()]):
            self.kept_steps.take_back(names, [counted for _, counted in sent if counted])

    def _weights(self) -> dict[str, torch.Tensor | None]:
        return {self.own_name(p): p if owner_of(p) is self else None for p in self.names}

    def _before_sending(self, parameters: Sequence[torch.Tensor]) -> int:
        """Returns the first one's priority. What backward reaches last, the next forward pass needs first."""
        self.begin_step()
        if self.auto:
            self.auto.on_gradients(parameters)
        self._counts_steps |= self._attachment.ledger.shared
        if not self._step and self._counts_steps:
            if self.choice.takes_momentum and not self._attachment.groups():
                raise SetupError(
                    "BytePS's momentum takes the place of the optimizer's: call model.attach(optimizer) first"
                )
            self._attachment.ledger.begin(self.prefix)
            self._take_back_unused()
            self._attachment.read_scale()
            if self.is_joined() and any(rule.codec.stateful for rule in self.choice.rules.rules):
                self._attachment.agree_on_scale(self.group, f"{self.prefix}/(loss scale)", self._has_joined)
        return len(self._step)

    def _tensor_like(self, parameter: torch.Tensor, values: torch.Tensor) -> TensorSpec:
        tensor, form = self._tensors.get(parameter), (dtype_name(values), tuple(values.shape))
        if tensor is None or tensor[1:3] != form:
            self.sent_as[parameter] = form
            tensor = self._tensors[parameter] = self.tensor(parameter)
        return tensor

    def _operation(self, parameter: torch.Tensor, values: torch.Tensor, memory: memoryview | Resident) -> Operation:
        """Averages a gradient in `memory`. `values` gives its dtype and its shape there."""
        priority, tensor = self._before_sending([parameter]), self._tensor_like(parameter, values)
        host, step = memory if isinstance(memory, memoryview) else None, self.kept_steps[tensor.name]
        operation = Operation(
            tensor,
            host,
            host,
            resident=None if isinstance(memory, memoryview) else memory,
            priority=priority,
            step=step,
            scale=self._attachment.scale,
            checks_finite=self._counts_steps,
        )
        self._step[id(parameter)] = Sent(
            operation, (self.kept_steps.slot(tensor.name), step) if self._counts_steps else None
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
            batch = self._batches[ids[0]] = Batch(form, tensors, self.kept_steps)
        route = batch.route(self.group.engine, buffer, machine, is_reused=shapes is None)
        self.machine_in_use = machine if route.gathers else self.machine_in_use
        steps, samples = self.kept_steps.at(batch.slots), []
        if self._counts_steps and not parameters[0].is_complex() and self.codec_check.is_due(steps):
            parts = route.values.split([math.prod(tensor.shape) for tensor in batch.specs])
            samples = list(filter(None, map(self.codec_check.begin, batch.specs, steps.tolist(), parts)))
        request = Bucket(batch.tensors, route.memory, priority, steps, self._attachment.scale, self._counts_steps)
        self._step.update(dict.fromkeys(ids, Sent(request, (batch.slots, steps) if self._counts_steps else None)))
        return Departure(request, route, samples)

    def through_compressor(self, parameter: torch.Tensor, gradient: torch.Tensor) -> Plan:
        """Overwrites `gradient` with the mean, by way of the user's own compressor."""
        compressor = self.choice.compressor
        values, context = compressor.compress(gradient)
        if resident := residents.resident(self.group.engine, values, values, {"none"}):
            plan = Plan([self._operation(parameter, values, resident)], lambda: None)
        elif values.is_floating_point() or values.is_complex():
            host = on_host(values)
            plan = Plan([self._operation(parameter, host, bytes_of(host))], lambda: write_back(host, values))
        else:
            plan = self.group.reduce(self.names[parameter], values, values, "mean")
            self._step[id(parameter)] = Sent(plan.operations[0])

        def deliver() -> None:
            plan.deliver()
            gradient.detach().copy_(compressor.decompress(values, context).view_as(gradient))

        return Plan(plan.operations, deliver)

    def average_sparse(self, parameter: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        """Blocks."""
        self.begin_step()
        total, ranks = self.group.sum_sparse(self.names[parameter], gradient)
        self._sparse_overflow |= self._counts_steps and not total.values().isfinite().all()
        return total / ranks

    def end_step(self) -> None:
        """Waits for the step's results. A loss scaler skips a step with any overflow, so codecs forget it too."""
        with self._changing():
            self._end_step()

    def _end_step(self) -> None:
        self.release()
        if self._in_step:  # a checkpoint also gets here, perhaps in the middle of a step that torch carries
            self._goes_by_stock = None
        sent, self._step = list(dict(zip(map(id, self._step.values()), self._step.values(), strict=True)).values()), {}
        left_out, self.left_out, self._in_step = self.left_out, None, False
        self.group.engine.wait([request for request, _ in sent])
        if left_out and left_out.differed and not (self._has_warned_of_edits or self.is_joined()):
            self._has_warned_of_edits = True
            self.log(
                "what earlier passes left in .grad differs between ranks, so that part travels without compression"
            )
        if sent:
            self.was_lossy = left_out is not None
            self.earlier_passes.after_exchange(self.was_lossy)
            residents.after_step()
            vote = self._overflow_vote(sent)
            if self._may_owe:  # a step that overflows pays nothing
                self._may_owe = bool(vote.wait()[0]) if vote else not all(request.finite for request, _ in sent)
            self._attachment.ledger.finish(self.prefix, sent, self._sparse_overflow, vote)
            self._sparse_overflow, self._last_sent = False, sent if self.unused and self._counts_steps else []
            self.codec_check.end(self._attachment.scale, is_valid=not self._has_joined)
            self._count_step()
        if self._replica_check:
            self._replica_check.end()

    def _overflow_vote(self, sent: list[Sent]) -> Handle[list[int]] | None:
        """A loss scaler skips the step on every shard if one of them has overflowed."""
        if not (self._siblings and self._counts_steps):
            return None
        overflowed = not all(request.finite for request, _ in sent)
        return self._siblings.vote(f"{self.holders_prefix}/(overflow){self._siblings.series}", [overflowed])

    def log(self, line: str) -> None:
        """Once for all ranks."""
        if self.group.position == 0:
            logger.warning("%s: %s", self.prefix, line)
