"""The reduction inside a machine, for tensors in host memory.

Each rank copies its tensor into shared memory. A chunk's owner reads every copy while it encodes
(a reduce-scatter), and writes the result into every copy (an all-gather).
"""

import os
from collections.abc import Iterable, Sequence
from typing import Protocol

from psrt import _native
from psrt.errors import PsrtError, SetupError
from psrt.protocol.messages import SharedRegion, Slot
from psrt.transport.shared_memory import Allocator, OwnedRegion, open_region
from psrt.worker.operation import Operation
from psrt.worker.placement import local_share
from psrt.worker.transfer import Transfer

_MAX_STAGING_BYTES = 256 << 30


class LocalReducer(Protocol):
    """The last two calls come in one order on all of a machine's ranks."""

    local_rank: int

    def stage(self, operation: Operation) -> Slot: ...

    def reduce_scatter(self, operation: Operation, members: Sequence[int], slots: Sequence[Slot]) -> Transfer: ...

    def all_gather(self, operation: Operation) -> None: ...


def new_staging_region() -> OwnedRegion:
    try:
        return OwnedRegion(min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), _MAX_STAGING_BYTES))
    except OSError as error:
        raise SetupError(f"cannot map memory for this machine's ranks to share: {error}") from None


def _hull(ranges: Iterable[tuple[int, int]]) -> tuple[int, int]:
    filled = [(first, end) for first, end in ranges if end > first]
    return (min(filled)[0], max(end for _, end in filled)) if filled else (0, 0)


class SharedMemoryReducer:
    def __init__(self, local_rank: int, regions: Sequence[SharedRegion]) -> None:
        try:
            self._memories = [open_region(region) for region in regions]
        except OSError as error:
            raise SetupError(
                f"the ranks of one DMLC_WORKER_ID must run in one container as one user, to share memory: {error}"
            ) from None
        self.local_rank = local_rank
        self._allocator = Allocator(len(self._memories[local_rank]))
        self._offsets: dict[Operation, int] = {}

    def _copy_of(self, operation: Operation, local_rank: int, offset: int) -> memoryview:
        return self._memories[local_rank][offset : offset + operation.layout.dense_bytes]

    def stage(self, operation: Operation) -> Slot:
        offset = self._allocator.allocate(operation.layout.dense_bytes)
        if offset is None:
            raise PsrtError(f"no shared memory is left for {operation.tensor.name!r}: too much is in flight")
        self._offsets[operation] = offset
        if operation.source is not None:
            _native.copy(operation.source, self._copy_of(operation, self.local_rank, offset))
        return Slot(offset, *operation.given_chunks, *operation.wanted_chunks)

    def reduce_scatter(self, operation: Operation, members: Sequence[int], slots: Sequence[Slot]) -> Transfer:
        copies = [self._copy_of(operation, member, slot.offset) for member, slot in zip(members, slots, strict=True)]
        position = members.index(self.local_rank)
        return Transfer(
            operation,
            sources=[copy for copy, slot in zip(copies, slots, strict=True) if slot.gives_end],
            targets=[copy for copy, slot in zip(copies, slots, strict=True) if slot.wants_end],
            share=local_share(operation.tensor.name, operation.layout, position, len(members)),
            gives=_hull((slot.gives_first, slot.gives_end) for slot in slots),
            wants=_hull((slot.wants_first, slot.wants_end) for slot in slots),
        )

    def all_gather(self, operation: Operation) -> None:
        offset, layout = self._offsets.pop(operation), operation.layout
        if operation.target is not None:
            result, wanted = self._copy_of(operation, self.local_rank, offset), operation.wanted_chunks
            _native.copy(layout.dense(result, *wanted), layout.dense(operation.target, *wanted))
        self._allocator.free(offset)
