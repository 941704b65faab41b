"""First k of n. Every engine takes part in every round, whatever its program is doing, and logs the result."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from psrt.compression.layout import layout_of
from psrt.protocol.messages import TensorSpec
from psrt.protocol.pace_messages import Opened
from psrt.transport.bulk import new_buffer
from psrt.worker.operation import Operation
from psrt.worker.relaxed.quorum_client import QuorumClient

if TYPE_CHECKING:
    from psrt.worker.engine import Engine


class LoggedRound(NamedTuple):
    settings: str
    contributors: int
    sums: Sequence[memoryview]
    operations: Sequence[Operation]


class FirstKRounds(QuorumClient):
    def __init__(self, engine: "Engine", name: str, catch_up: Callable[[], None]) -> None:
        self.tensors: Sequence[TensorSpec] = ()  # what each round sums
        self.steps: list[int] = []  # their codecs' step counts
        self.counts_steps: Sequence[bool] = ()  # whose counts rise; a residual is paid again until its count does
        self.contribution: Sequence[memoryview] = ()  # for this rank's next turn
        self._log: collections.deque[LoggedRound] = collections.deque()
        super().__init__(engine, name, catch_up)

    def on_opened(self, message: Opened) -> None:
        sums, operations = [], []
        for index, tensor in enumerate(self.tensors):
            layout = layout_of(tensor.dtype, tensor.shape, tensor.op, tensor.codec)
            codec, source = layout.codec, None
            if self.engine.rank in message.contributors:
                source = self.contribution[index]
            elif codec.stateful or codec.per_rank or codec.values["clip"] or tensor.name in self.engine.states:
                source = np.zeros(layout.dense_bytes, np.uint8).data  # its residual goes on draining
            sums.append(new_buffer(layout.dense_bytes) if source is None else source)
            operations.append(Operation(tensor, source, sums[-1], step=self.steps[index]))
            self.steps[index] += self.counts_steps[index]
        self.engine.pacing.operations += operations
        if not self.engine.pacing.leaving:
            self._log.append(LoggedRound(message.settings, len(message.contributors), sums, operations))

    def missed(self) -> Iterator[LoggedRound]:
        """The rounds that have opened so far, in order, each once it is complete."""
        for _ in range(len(self._log)):
            self.engine.wait(self._log[0].operations)
            yield self._log.popleft()
