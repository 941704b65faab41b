"""One rank's share of one round, and the byte work on it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from psrt import _native
from psrt.worker.operation import Operation


@dataclass(eq=False, slots=True)
class Transfer:
    """`sources` and `targets` are whole dense tensors, one for each local rank that gives or wants."""

    operation: Operation
    sources: Sequence[memoryview]
    targets: Sequence[memoryview]
    share: tuple[int, int]
    gives: tuple[int, int]
    wants: tuple[int, int]
    finite: bool = True
    whole: bool = True  # no rank that the result needed has died
    in_flight: int = 0  # chunks pushed and not yet answered
    unanswered: dict[int, int] = field(default_factory=dict)  # by server: chunks queued or in flight

    @classmethod
    def alone(cls, operation: Operation) -> "Transfer":
        """For the only rank of its machine that takes part."""
        sources, targets = ([] if values is None else [values] for values in (operation.source, operation.target))
        share = 0, operation.layout.chunks
        return cls(operation, sources, targets, share, operation.given_chunks, operation.wanted_chunks)

    def ready_payload(self, first: int, end: int) -> memoryview | None:
        """The source's own bytes, where they need no work."""
        layout = self.operation.layout
        untouched = len(self.sources) == 1 and not layout.lossy and self.operation.state is None
        return layout.dense(self.sources[0], first, end) if untouched else None

    def encode(self, first: int, end: int, machine: int, out: memoryview) -> int:
        layout = self.operation.layout
        sources = [layout.dense(source, first, end) for source in self.sources]
        return layout.encode(self.operation.run(first, end), sources, machine, out)

    def decode(self, first: int, end: int, payload: memoryview) -> None:
        operation = self.operation
        result = operation.layout.dense(self.targets[0], first, end)
        operation.layout.decode(operation.run(first, end), payload, result)
        self._spread(result, first, end)

    def reduce_in_place(self) -> None:
        """For a round that never leaves the machine, and so is exact."""
        layout = self.operation.layout
        if self.sources and self.targets:
            result = layout.dense(self.targets[0], *self.share)
            self.encode(*self.share, 0, result)
            self._spread(result, *self.share)

    def _spread(self, result: memoryview, first: int, end: int) -> None:
        layout = self.operation.layout
        if self.operation.checks_finite and not layout.is_finite(result):
            self.finite = False
        for target in self.targets[1:]:
            _native.copy(result, layout.dense(target, first, end))
