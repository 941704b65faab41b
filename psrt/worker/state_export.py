"""One rank collects the others' codec state. Their engines answer, whatever their programs are doing."""

from collections import defaultdict

import numpy as np

from psrt._native import WorkerCore
from psrt.compression.arrays import Floats, bytes_of, encoded
from psrt.compression.state import StateStore
from psrt.protocol.messages import BY_ENGINE, StatePart, StateRequest, TensorSpec
from psrt.worker.operation import Operation


def _values(states: StateStore, part: StatePart) -> Floats:
    array = states.kept(part.name, part.step).arrays.get(part.slot)
    return np.zeros(part.end - part.start, np.float32) if array is None else array[part.start : part.end]


def _copy(part: StatePart, holder: int, collector: int, source: Floats | None, target: Floats | None) -> Operation:
    name, ranks = f"{part.name} ({part.slot} of rank {holder} for rank {collector})", tuple(sorted((holder, collector)))
    tensor = TensorSpec(name, "bytes", (4 * (part.end - part.start),), "copy", ranks=ranks, origin=BY_ENGINE)
    operation = Operation(tensor, *(None if values is None else bytes_of(values) for values in (source, target)))
    # At a step boundary, what is left of an export is for a collector that has died, or that has all it wanted.
    operation.ticket.disposable = True
    return operation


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
            self.operations.append(_copy(part, holder, self._collector, None, into))

    def requests(self) -> list[StateRequest]:
        return [StateRequest(holder, self._collector, tuple(parts)) for holder, parts in self._parts.items()]


def answer(request: StateRequest, states: StateStore, core: WorkerCore) -> list[Operation] | None:
    """None while a round that the collector has finished is still writing its state here."""
    for part in request.parts:
        if (step := core.step_under_way(encoded(part.name))) is not None and step < part.step:
            return None
    return [_copy(part, request.holder, request.collector, _values(states, part), None) for part in request.parts]
