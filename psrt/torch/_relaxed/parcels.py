"""What a worker pushes in one round of local steps."""

import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from psrt.compression.state import UNKNOWN_SCALE
from psrt.protocol.messages import TensorSpec
from psrt.torch._gradients.gradients import Gradients
from psrt.torch._relaxed.outer_weights import ByParameter, own_part, wide_dtype
from psrt.torch._runtime import residents
from psrt.torch._runtime.buffers import bytes_of, dtype_name, on_host
from psrt.torch._runtime.kept_steps import Counts
from psrt.worker.operation import Bucket, Operation, Request, TensorList
from psrt.worker.resident import Resident

# Earlier rounds go first, and all of them after the program's own collectives, for which it may be waiting.
_FIRST_PRIORITY, _PRIORITIES_PER_ROUND = -(1 << 30), 1 << 20


class _Bundle(NamedTuple):
    """Tensors of one dtype and device, which lie end to end in one buffer."""

    parameters: list[torch.Tensor]
    shapes: list[torch.Size]
    dtype: torch.dtype
    device: torch.device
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
        self.shares = torch.zeros(shares, dtype=torch.float64, device="cpu")  # how much the values count
        self.signals = torch.zeros(signals, dtype=torch.float64, device="cpu")  # each becomes the highest of all
        self.bases: ByParameter = {}  # the weights whose change this is
        self.steps = 0  # that the worker had taken by then
        self.pushed_at = self.done_at = 0.0

    def values(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each parameter with its part."""
        for bundle, buffer in zip(self.bundles, self.buffers, strict=True):
            parts = buffer.split([shape.numel() for shape in bundle.shapes])
            yield from zip(bundle.parameters, map(torch.Tensor.view, parts, bundle.shapes), strict=True)


class ParcelSender:
    """For one cut of the model and one choice of codecs, in one generation of ranks."""

    def __init__(
        self, gradients: Gradients, fragments: Sequence[Sequence[torch.Tensor]], shares: int, signals: int, timed: bool
    ) -> None:
        self._engine, self._kept_steps = gradients.group.engine, gradients.kept_steps
        self._counts_steps, self._timed = gradients.may_have_state, timed
        self._bundles = [list(self._bundle(gradients, parameters)) for parameters in fragments]
        self._counts = shares, signals
        # The rounds of one name run one after another, and those of different fragments must overlap.
        self._labels = [
            (
                TensorSpec(f"{gradients.prefix}/(work {n})", "float64", (shares,), "mean", ranks=gradients.group.ranks),
                TensorSpec(f"{gradients.holders_prefix}/(signals {n})", "float64", (signals,), "max"),
            )
            for n in range(len(fragments))
        ]

    def _bundle(self, gradients: Gradients, parameters: Sequence[torch.Tensor]) -> Iterator[_Bundle]:
        alike: dict[tuple[torch.dtype, torch.device], list[torch.Tensor]] = {}
        for parameter in parameters:
            dtype, shape = wide_dtype(parameter), own_part(parameter).shape
            gradients.sent_as[parameter] = dtype_name(torch.empty(0, dtype=dtype)), tuple(shape)
            if shape.numel():
                alike.setdefault((dtype, parameter.device), []).append(parameter)
        for (dtype, device), members in alike.items():
            tensors, shapes = list(map(gradients.tensor, members)), [own_part(p).shape for p in members]
            slots = self._kept_steps.slots(tensor.name for tensor in tensors)
            yield _Bundle(
                members, shapes, dtype, device, TensorList(tensors), slots, {tensor.codec for tensor in tensors}
            )

    def _parcel(self, fragment: int, is_own: bool) -> Parcel:
        return Parcel(fragment, self._bundles[fragment], *self._counts, is_own)

    def zeros(self, fragment: int) -> Parcel:
        return self._parcel(fragment, is_own=False)

    def empty(self, fragment: int) -> Parcel:
        """On the parameters' devices. Fill it, and then `seal` it."""
        return self._parcel(fragment, is_own=True)

    def seal(self, parcel: Parcel) -> Parcel:
        for index, (buffer, bundle) in enumerate(zip(parcel.buffers, parcel.bundles, strict=True)):
            if (memory := residents.resident(self._engine, buffer, buffer, bundle.specs)) is None:
                parcel.buffers[index] = on_host(buffer)
            parcel.memories.append(memory or bytes_of(parcel.buffers[index]))
        return parcel

    def push(self, number: int, parcel: Parcel) -> Sequence[Request]:
        requests: list[Request] = []
        priority = _FIRST_PRIORITY - number * _PRIORITIES_PER_ROUND
        for bundle, memory in zip(parcel.bundles, parcel.memories, strict=True):
            steps = self._kept_steps.at(bundle.slots)
            requests.append(Bucket(bundle.tensors, memory, priority, steps, UNKNOWN_SCALE, False))
            self._kept_steps.raise_to(bundle.slots, steps + self._counts_steps)
        for tensor, values in zip(self._labels[parcel.fragment], (parcel.shares, parcel.signals), strict=True):
            if len(values):
                requests.append(Operation(tensor, bytes_of(values), bytes_of(values)))
        parcel.pushed_at = time.monotonic()
        self._engine.submit(requests)
        if self._timed:
            self._engine.when_done(requests[0], lambda: setattr(parcel, "done_at", time.monotonic()))
        return requests
