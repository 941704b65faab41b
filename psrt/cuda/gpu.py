"""The device seam on a real GPU. torch owns the memory, the streams and NCCL; CuPy loads and launches the kernels."""

import os
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import cupy
import numpy as np
import torch
import torch.distributed as dist

from psrt._native import KERNEL_THREADS, KERNELS
from psrt.cuda.collectives import BackendCollectives, buffer_of
from psrt.cuda.device import Buffer, Event
from psrt.cuda.source import compiled


def _recorded(stream: torch.cuda.Stream) -> Event:
    event = torch.cuda.Event(blocking=True)  # so that a waiting thread sleeps
    event.record(stream)
    return event


class GpuStream:
    def __init__(self, index: int, kernels: dict[str, Any]) -> None:
        self._index, self._kernels = index, kernels
        self.torch = torch.cuda.Stream(index, priority=-1)  # ahead of backward, since the network waits for it
        with cupy.cuda.Device(index):
            if hasattr(cupy.cuda.Stream, "from_external") and hasattr(self.torch, "__cuda_stream__"):
                self._cupy = cupy.cuda.Stream.from_external(self.torch)
            else:
                self._cupy = cupy.cuda.ExternalStream(self.torch.cuda_stream, index)

    def enter(self) -> None:
        """Only psrt's own threads come here. Each starts on GPU 0, and would create a context there."""
        torch.cuda.set_device(self._index)
        cupy.cuda.runtime.setDevice(self._index)

    def allocate(self, nbytes: int) -> Buffer:
        self.enter()
        with torch.cuda.stream(self.torch):
            return buffer_of(torch.empty(nbytes, dtype=torch.uint8, device=torch.device("cuda", self._index)))

    def upload(self, pinned: int, address: int, nbytes: int) -> None:
        self._copy(pinned, address, nbytes)

    def download(self, address: int, pinned: int, nbytes: int) -> None:
        self._copy(address, pinned, nbytes)

    def _copy(self, source: int, out: int, nbytes: int) -> None:
        self.enter()
        runtime = cupy.cuda.runtime
        runtime.memcpyAsync(out, source, nbytes, runtime.memcpyDefault, self.torch.cuda_stream)

    def launch(self, kernel: str, thread_blocks: int, addresses: Sequence[int]) -> None:
        self.enter()
        self._kernels[kernel]((thread_blocks,), (KERNEL_THREADS,), tuple(map(np.uint64, addresses)), 0, self._cupy)

    def record(self) -> Event:
        self.enter()
        return _recorded(self.torch)

    def wait(self, event: Any) -> None:
        self.enter()
        self.torch.wait_event(event)


class Nccl:
    def __init__(self, backend: Any) -> None:
        self._collectives = BackendCollectives(backend)

    def reduce_scatter(self, stream: Any, rows: Buffer, out: Buffer) -> None:
        with torch.cuda.stream(stream.torch):
            self._collectives.reduce_scatter(rows.owner, out.owner)

    def all_gather(self, stream: Any, row: Buffer, out: Buffer) -> None:
        with torch.cuda.stream(stream.torch):
            self._collectives.all_gather(row.owner, out.owner)

    def close(self, abort: bool) -> None:
        self._collectives.close(abort)


class Gpu:
    def __init__(self, device: torch.device, open_nccl: Callable[[dist.Store, int, int, float], Any]) -> None:
        """Compiles the kernels, unless they are cached."""
        self._index, self._open_nccl = device.index, open_nccl
        properties = torch.cuda.get_device_properties(device)
        # NCCL lets ranks share a GPU if it takes them for different hosts.
        self.identity = zlib.crc32(f"{properties.uuid} {os.environ.get('NCCL_HOSTID')}".encode())
        image = compiled(f"{properties.major}{properties.minor}")
        with cupy.cuda.Device(self._index):
            module = cupy.cuda.Module()
            module.load(image)
            self._kernels = {name: module.get_function(name) for name in KERNELS}

    def stream(self) -> GpuStream:
        return GpuStream(self._index, self._kernels)

    def pinned(self, nbytes: int) -> tuple[Buffer, memoryview]:
        with torch.cuda.device(self._index):
            tensor = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        return buffer_of(tensor), tensor.numpy().data

    def mark(self) -> Event:
        return _recorded(torch.cuda.current_stream(self._index))

    def collectives(self, store: dist.Store, rank: int, size: int, seconds: float) -> Nccl:
        return Nccl(self._open_nccl(store, rank, size, seconds))
