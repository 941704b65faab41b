"""Finds out whether a machine's ranks have all come to the same exchange, so that its GPUs may run collectives.

During backward, gradients come in no order that ranks share: some may lack a few, and a rank that has called `join()`
has none. So on a machine with several GPUs, they wait for backward's end.
"""

import itertools
import threading
import zlib
from collections.abc import Container, Sequence

import torch

from psrt.torch._c10d.replicas import SameMachine
from psrt.torch._replica.table import Table
from psrt.worker import interrupts


class RollCall:
    def __init__(self, table: Table, occasion: object, unsent: Container[torch.Tensor], label: str) -> None:
        """Ranks are at the same point if they name the same `occasion`."""
        self.engine, self._parameters = table.group.engine, table.in_name_order()
        neighbours = SameMachine(self.engine, table.group.timeout)
        self._mark = 1 + zlib.crc32(ascii(occasion).encode())
        numbers = [self._mark, *(parameter in unsent for parameter in self._parameters)]
        self.vote = neighbours.vote(f"{table.prefix}/(roll call){neighbours.series}", numbers, "sum", label)

    @property
    def is_complete(self) -> bool:
        return self.vote.wait()[0] == self._mark * self.engine.config.local_size

    @property
    def unsent_on_any(self) -> list[torch.Tensor]:
        return list(itertools.compress(self._parameters, self.vote.wait()[1:]))


def are_complete(calls: Sequence[RollCall]) -> bool:
    """Of one occasion, so any answers for all. A rank that is at another may come to some of them only much later."""
    answered = threading.Event()
    for call in calls:
        call.engine.when_done(call.vote.operations[0], answered.set)
    interrupts.await_success(answered.wait)
    return next(call for call in calls if call.vote.operations[0].done).is_complete
