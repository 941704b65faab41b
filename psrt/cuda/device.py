"""The seam between the GPU pipeline and the hardware. Nothing here waits, except `Event.synchronize`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol


class Buffer(NamedTuple):
    """Once its owner is dropped, the stream that allocated it may reuse it. Hold it until other streams are done."""

    owner: Any
    address: int
    nbytes: int

    def part(self, start: int, nbytes: int) -> "Buffer":
        assert 0 <= start <= start + nbytes <= self.nbytes
        return Buffer(self.owner, self.address + start, nbytes)


def buffer_of(tensor: Any) -> Buffer:
    """The memory of a contiguous torch tensor."""
    return Buffer(tensor, tensor.data_ptr(), tensor.nbytes)


class Event(Protocol):
    def synchronize(self) -> None: ...


class Stream(Protocol):
    def allocate(self, nbytes: int) -> Buffer: ...

    def upload(self, pinned: Buffer, out: Buffer) -> None: ...

    def download(self, source: Buffer, pinned: Buffer) -> None: ...

    def launch(self, kernel: str, thread_blocks: int, addresses: Sequence[int]) -> None:
        """Only on psrt's own threads, and once the device has loaded its kernels."""

    def as_current(self) -> AbstractContextManager[object]:
        """Within it, this thread's torch operations and collectives go to this stream."""

    def record(self) -> Event: ...

    def wait(self, event: Event) -> None: ...


class Device(Protocol):
    identity: int  # 32 bits that differ among a machine's GPUs

    def load_kernels(self) -> None:
        """Raises NoKernels if this installation has none, and anything else if they fail to load."""

    def adopt_thread(self) -> None:
        """Each of psrt's threads calls it first. A new thread starts on GPU 0, and would create a context there."""

    def stream(self) -> Stream: ...

    def pinned(self, nbytes: int) -> tuple[Buffer, memoryview]: ...

    def mark(self) -> Event:
        """Follows all that the calling thread has queued on its current stream."""

    def follow(self, event: Event) -> None:
        """Makes the calling thread's current stream wait."""

    def process_group(self, store: Any, rank: int, size: int, seconds: float) -> Any:
        """One of torch.distributed's, for the ranks of a machine."""


class NoKernels(Exception):
    """It says why, and how to get them."""
