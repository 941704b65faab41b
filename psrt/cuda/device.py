"""The seam between the GPU pipeline and the hardware. Nothing here waits, except `Event.synchronize`."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol


class Buffer(NamedTuple):
    """Once its owner is dropped, the stream that allocated it may reuse it. Hold it until other streams are done."""

    owner: Any
    address: int
    nbytes: int

    def part(self, start: int, nbytes: int) -> "Buffer":
        assert 0 <= start <= start + nbytes <= self.nbytes
        return Buffer(self.owner, self.address + start, nbytes)


class Event(Protocol):
    def synchronize(self) -> None: ...


class Stream(Protocol):
    def allocate(self, nbytes: int) -> Buffer: ...

    def upload(self, pinned: int, address: int, nbytes: int) -> None: ...

    def download(self, address: int, pinned: int, nbytes: int) -> None: ...

    def launch(self, kernel: str, thread_blocks: int, addresses: Sequence[int]) -> None: ...

    def record(self) -> Event: ...

    def wait(self, event: Event) -> None: ...


class Collectives(Protocol):
    """Among a machine's ranks, on whole allocations. The longer buffer has a row for each rank."""

    def reduce_scatter(self, stream: Stream, rows: Buffer, out: Buffer) -> None:
        """Sums, in fp32."""

    def all_gather(self, stream: Stream, row: Buffer, out: Buffer) -> None: ...

    def close(self, abort: bool) -> None: ...


class Device(Protocol):
    identity: int  # 32 bits that differ among a machine's GPUs

    def stream(self) -> Stream: ...

    def pinned(self, nbytes: int) -> tuple[Buffer, memoryview]: ...

    def mark(self) -> Event:
        """Follows all that the calling thread has queued on its current stream."""

    def collectives(self, store: Any, rank: int, size: int, seconds: float) -> Collectives:
        """Blocks until all ranks have called it."""
