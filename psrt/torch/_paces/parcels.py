"""What a worker pushes in one round. The result is the sum of the values, over the sum of the work that is in them."""

import collections
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from psrt.compression.sparsifiers import SparseLoCo
from psrt.compression.spec import parse_spec
from psrt.compression.state import UNKNOWN_SCALE
from psrt.protocol.messages import BY_PACE, TensorSpec
from psrt.torch._c10d.shares import machines_of
from psrt.torch._paces.outer_weights import ByParameter, own_part, wide_dtype
from psrt.torch._replica.table import Table
from psrt.torch._runtime import residents
from psrt.torch._runtime.buffers import bytes_of, dtype_name, on_host
from psrt.torch._runtime.kept_steps import Counts
from psrt.worker.operation import Bucket, Operation, Request, TensorList
from psrt.worker.resident import Resident

# Earlier rounds go first, and all of them after the program's own collectives, for which it may be waiting.
_FIRST_PRIORITY, _PRIORITIES_PER_ROUND = -(1 << 30), 1 << 20
WORK = SPAN = 0  # the first of the shares, and of the signals


class _Bundle(NamedTuple):
    """Tensors of one dtype and device, which lie end to end in one buffer."""

    parameters: list[torch.Tensor]
    shapes: list[torch.Size]
    dtype: torch.dtype
    device: torch.device
    is_over_senders: bool  # its codec averages each place over the machines that sent it
    tensors: TensorList
    slots: Counts
    specs: set[str]


class Parcel:
    """Its tensors hold this worker's values until the round is done, and the means from then on."""

    def __init__(self, fragment: int, bundles: Sequence[_Bundle], shares: int, signals: int, is_own: bool) -> None:
        self.fragment, self.bundles, self.is_own = fragment, bundles, is_own
        make = torch.empty if is_own else torch.zeros
        self.buffers = [
            make(sum(map(torch.Size.numel, b.shapes)), dtype=b.dtype, device=b.device if is_own else "cpu")
            for b in bundles
        ]
        self.memories: list[memoryview | Resident] = [] if is_own else list(map(bytes_of, self.buffers))
        self.shares = torch.zeros(shares, dtype=torch.float64, device="cpu")  # each becomes the mean of all
        self.signals = torch.zeros(signals, dtype=torch.int64, device="cpu")  # each becomes the highest of all
        self.bases: ByParameter = {}  # the weights whose change this is
        self.steps = self.number = 0  # that the worker had taken by then; of its round
        self.mark = 0  # of the weights that the worker showed
        self.requests: list[Request] = []
        self.sent, self.seconds = threading.Event(), 0.0

    @property
    def is_sent(self) -> bool:
        return self.sent.is_set()

    def wait(self, seconds: float) -> bool:
        return self.sent.wait(seconds) and all(request.wait(seconds) for request in self.requests)

    def values(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each parameter with its part."""
        for bundle, buffer in zip(self.bundles, self.buffers, strict=True):
            parts = buffer.split([shape.numel() for shape in bundle.shapes])
            yield from zip(bundle.parameters, map(torch.Tensor.view, parts, bundle.shapes), strict=True)


class ParcelSender:
    """For one cut of the model and one choice of codecs, in one generation of ranks."""

    def __init__(
        self, table: Table, fragments: Sequence[Sequence[torch.Tensor]], shares: int, signals: int, is_wide: bool
    ) -> None:
        """Besides the work and the span, each parcel has so many `shares` and `signals`."""
        self._table, self._engine, self._is_wide = table, table.engine, is_wide
        self._bundles = [list(self._bundle(parameters)) for parameters in fragments]
        # For a codec that averages over senders, the last shares say which ranks are.
        self._senders = table.engine.size * any(b.is_over_senders for bundles in self._bundles for b in bundles)
        self._counts = 1 + shares + self._senders, 1 + signals
        self._unsent: collections.deque[tuple[Parcel, Callable[[], None]]] = collections.deque()
        self._lock = threading.RLock()

    def _bundle(self, parameters: Sequence[torch.Tensor]) -> Iterator[_Bundle]:
        table, alike = self._table, dict[tuple[torch.dtype, torch.device, bool], list[torch.Tensor]]()
        for parameter in parameters:
            dtype, shape = wide_dtype(parameter) if self._is_wide else parameter.dtype, own_part(parameter).shape
            table.sent_as[parameter] = dtype_name(torch.empty(0, dtype=dtype)), tuple(shape)
            is_over_senders = (
                isinstance(parse_spec(table.tensor(parameter).codec), SparseLoCo) and table.crosses_servers
            )
            if shape.numel():
                alike.setdefault((dtype, parameter.device, is_over_senders), []).append(parameter)
        for form, members in alike.items():
            tensors = [table.tensor(parameter)._replace(origin=BY_PACE) for parameter in members]
            slots, shapes = table.kept_steps.slots(t.name for t in tensors), [own_part(p).shape for p in members]
            yield _Bundle(members, shapes, *form, TensorList(tensors), slots, {tensor.codec for tensor in tensors})

    def parcel(self, fragment: int, is_own: bool) -> Parcel:
        """Zeros, or else room on the parameters' devices: fill that, and then `seal` it."""
        return Parcel(fragment, self._bundles[fragment], *self._counts, is_own)

    def seal(self, parcel: Parcel, work: int, span: int) -> Parcel:
        """The mean step of all the `work` will count `span` times. Without work, the values count for nothing."""
        parcel.shares[WORK], parcel.signals[SPAN] = work, span * bool(work)
        if self._senders:
            parcel.shares[self._engine.rank - self._senders] = bool(work)
        for index, (buffer, bundle) in enumerate(zip(parcel.buffers, parcel.bundles, strict=True)):
            if (
                memory := residents.resident(self._engine, buffer if work else buffer.zero_(), buffer, bundle.specs)
            ) is None:
                parcel.buffers[index] = on_host(buffer)
            parcel.memories.append(memory or bytes_of(parcel.buffers[index]))
        return parcel

    def _divisor(self, parcel: Parcel, bundle: _Bundle) -> float:
        divisor = float(parcel.shares[WORK]) / max(1, int(parcel.signals[SPAN]))
        if bundle.is_over_senders and divisor:  # a rank without work counts if its machine has some
            sent = parcel.shares[-self._senders :].tolist()
            divisor /= sum(len(ranks) * max(sent[rank] for rank in ranks) for ranks in machines_of(self._table.group))
        return divisor or 1.0

    def results(self, parcel: Parcel) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Once, when its round is done."""
        for bundle, buffer in zip(parcel.bundles, parcel.buffers, strict=True):
            if (divisor := self._divisor(parcel, bundle)) != 1:
                buffer.div_(divisor)
        return ((parameter, values.to(parameter.device)) for parameter, values in parcel.values())

    def push(self, number: int, parcel: Parcel, when_done: Callable[[], None]) -> None:
        """Residuals are rescaled to each round's divisor, as to a loss scale, so there the values wait for that."""
        table, started, parcel.number = self._table, time.monotonic(), number
        # The rounds of one name run one after another, and those of different fragments must overlap.
        for name, values, op, ranks in (
            (f"{table.prefix}/(work {parcel.fragment})", parcel.shares, "mean", table.group.ranks),
            (f"{table.holders_prefix}/(signals {parcel.fragment})", parcel.signals, "max", table.holders.ranks),
        ):
            tensor = TensorSpec(name, dtype_name(values), (len(values),), op, ranks=ranks, origin=BY_PACE)
            parcel.requests.append(Operation(tensor, bytes_of(values), bytes_of(values)))

        def on_done() -> None:
            parcel.seconds = time.monotonic() - started
            when_done()

        self._engine.submit(parcel.requests)
        if table.has_residuals:
            self._unsent.append((parcel, on_done))
            self._after(parcel.requests, self._send_weighed)
        else:
            self._send_values(parcel, on_done)

    def _after(self, requests: Sequence[Request], callback: Callable[[], None]) -> None:
        pending = next((request for request in requests if not request.done), None)
        self._engine.when_done(pending, lambda: self._after(requests, callback)) if pending else callback()

    def _send_weighed(self) -> None:
        with self._lock:
            while self._unsent and not self._engine.failed and all(r.done for r in self._unsent[0][0].requests):
                self._send_values(*self._unsent.popleft())

    def _send_values(self, parcel: Parcel, on_done: Callable[[], None]) -> None:
        table, priority, buckets = self._table, _FIRST_PRIORITY - parcel.number * _PRIORITIES_PER_ROUND, []
        for bundle, memory in zip(parcel.bundles, parcel.memories, strict=True):
            steps = table.kept_steps.at(bundle.slots)
            scale = self._divisor(parcel, bundle) if table.has_residuals else UNKNOWN_SCALE
            buckets.append(Bucket(bundle.tensors, memory, priority, steps, scale, False))
            table.kept_steps.raise_to(bundle.slots, steps + table.may_have_state)
        self._engine.submit(buckets)
        parcel.requests = [*parcel.requests, *buckets]
        parcel.sent.set()
        self._after(parcel.requests, on_done)
