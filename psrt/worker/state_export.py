"""One rank collects the others' codec state. Their engines answer, whatever their programs are doing."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from psrt.compression.direction import bytes_of
from psrt.compression.plugin import Floats
from psrt.compression.state import StateStore
from psrt.protocol.messages import CODEC_STATE, StatePart, StateRequest, TensorSpec
from psrt.worker.operation import Operation


def _values(states: StateStore, part: StatePart) -> Floats:
    array = states.kept(part.name, part.step).arrays.get(part.slot)
    return np.zeros(part.end - part.start, np.float32) if array is None else array[part.start : part.end]


def _tensor(part: StatePart, holder: int, collector: int) -> TensorSpec:
    name, ranks = f"{part.name} ({part.slot} of rank {holder} for rank {collector})", tuple(sorted((holder, collector)))
    return TensorSpec(name, "bytes", (4 * (part.end - part.start),), "copy", ranks=ranks, label=CODEC_STATE)


class Collection:
    """No round can end without the collector, so the state that it asks for stands still."""

    def __init__(self, states: StateStore, collector: int) -> None:
        self._states, self._collector = states, collector
        self._parts: dict[int, list[StatePart]] = defaultdict(list)
        self.operations: list[Operation] = []

    def add(self, holder: int, part: StatePart, into: Floats) -> None:
        if holder == self._collector:
            into[:] = _values(self._states, part)
        elif part.end > part.start:
            self._parts[holder].append(part)
            self.operations.append(Operation(_tensor(part, holder, self._collector), None, bytes_of(into)))

    def requests(self) -> list[StateRequest]:
        return [StateRequest(holder, self._collector, tuple(parts)) for holder, parts in self._parts.items()]


def answer(request: StateRequest, states: StateStore, under_way: Iterable[Operation]) -> list[Operation] | None:
    """None while a round that the collector has finished is still writing its state here."""
    steps = {part.name: part.step for part in request.parts}
    if any((operation.step or 0) < steps.get(operation.tensor.name, 0) for operation in under_way):
        return None
    return [
        Operation(_tensor(part, request.holder, request.collector), bytes_of(_values(states, part)), None)
        for part in request.parts
    ]
