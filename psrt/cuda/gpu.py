"""The device seam on a real GPU. torch owns the memory, the streams and NCCL. Only the kernels need CuPy."""

import os
import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist

from psrt.cuda import install
from psrt.cuda.device import Buffer, Event, NoKernels, buffer_of


def _recorded(stream: torch.cuda.Stream) -> Event:
    event = torch.cuda.Event(blocking=True)  # so that a waiting thread sleeps
    event.record(stream)
    return event


def _bytes_of(buffer: Buffer) -> torch.Tensor:
    """Of a part of what `allocate` or `pinned` returned."""
    whole: torch.Tensor = buffer.owner
    return whole.narrow(0, buffer.address - whole.data_ptr(), buffer.nbytes)


class GpuStream:
    def __init__(self, gpu: "Gpu") -> None:
        self._gpu = gpu
        self._stream = torch.cuda.Stream(gpu.place, priority=-1)  # ahead of backward, since the network waits for it
        self._for_kernels: Any = None

    def as_current(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._stream)

    def allocate(self, nbytes: int) -> Buffer:
        with self.as_current():
            return buffer_of(torch.empty(nbytes, dtype=torch.uint8, device=self._gpu.place))

    def _copy(self, source: Buffer, out: Buffer) -> None:
        with self.as_current():
            _bytes_of(out).copy_(_bytes_of(source), non_blocking=True)

    upload = download = _copy

    def launch(self, kernel: str, thread_blocks: int, addresses: Sequence[int]) -> None:
        kernels = self._gpu.kernels
        if self._for_kernels is None:
            self._for_kernels = kernels.view_of(self._stream)
        kernels.launch(self._for_kernels, kernel, thread_blocks, addresses)

    def record(self) -> Event:
        return _recorded(self._stream)

    def wait(self, event: Any) -> None:
        self._stream.wait_event(event)


class Gpu:
    def __init__(self, place: torch.device, nccl_group: Callable[[dist.Store, int, int, float], Any]) -> None:
        self.place, self._nccl_group = place, nccl_group
        self._properties = torch.cuda.get_device_properties(place)
        # NCCL lets ranks share a GPU if it takes them for different hosts.
        self.identity = zlib.crc32(f"{self._properties.uuid} {os.environ.get('NCCL_HOSTID')}".encode())
        self.kernels: Any = None

    def load_kernels(self) -> None:
        if torch.version.hip:
            raise NoKernels("psrt has no kernels for ROCm")
        if problem := install.problem_with_cupy(torch.version.cuda or ""):
            raise NoKernels(problem)
        from psrt.cuda.kernels import Kernels

        self.kernels = Kernels(self.place.index, f"{self._properties.major}{self._properties.minor}")

    def adopt_thread(self) -> None:
        torch.cuda.set_device(self.place)

    def stream(self) -> GpuStream:
        return GpuStream(self)

    def pinned(self, nbytes: int) -> tuple[Buffer, memoryview]:
        with torch.cuda.device(self.place), torch.inference_mode(False):
            tensor = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        return buffer_of(tensor), tensor.numpy().data

    def mark(self) -> Event:
        return _recorded(torch.cuda.current_stream(self.place))

    def follow(self, event: Any) -> None:
        torch.cuda.current_stream(self.place).wait_event(event)

    def process_group(self, store: dist.Store, rank: int, size: int, seconds: float) -> Any:
        return self._nccl_group(store, rank, size, seconds)
