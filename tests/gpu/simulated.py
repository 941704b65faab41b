"""The device seam without a GPU: the real kernel source under tests/native/cuda_shim.h, and Gloo in NCCL's place.

A stream runs as late as CUDA would allow: nothing happens until the host waits for it, or for a stream that does.
So a missing wait reads stale data, a pinned buffer that is reused early sends wrong bytes, and freed memory is poison.
"""

import collections
import ctypes
import datetime
import hashlib
import os
import subprocess
import threading
import weakref
from pathlib import Path

import numpy as np

from psrt._native import KERNEL_THREADS
from psrt.cuda.device import Buffer
from psrt.cuda.source import kernel_source

SHIM = Path(__file__).parents[1] / "native/cuda_shim.h"
PLAIN = ("-O1",)
SANITIZED = ("-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
POISON = 0xFF  # NaN in every float dtype
_one_kernel_at_a_time = threading.Lock()


def build(folder, flags=PLAIN, source=None):
    """Returns the library's path. One that is already there is reused."""
    source = source or kernel_source()
    key = hashlib.blake2b(repr((source, SHIM.read_text(), flags)).encode(), digest_size=8).hexdigest()
    library = Path(folder, f"kernels-{key}.so")
    if not library.exists():
        partial = library.with_suffix(f".{os.getpid()}")
        exact = ["-std=c++17", "-ffp-contract=off", "-fno-strict-aliasing", "-fcf-protection=none"]
        command = ["g++", *exact, *flags, "-shared", "-fPIC", "-include", SHIM, "-xc++", "-", "-o", partial]
        subprocess.run(command, input=source, text=True, check=True)
        partial.replace(library)
    return library


class Memory:
    def __init__(self, array):
        self.array = array


class SimulatedEvent:
    def __init__(self, stream):
        self.stream, self.reached = stream, False

    def synchronize(self):
        if not self.reached:
            with self.stream.running:
                while not self.reached:
                    self.stream.queue[0]()
                    self.stream.queue.popleft()


class SimulatedStream:
    def __init__(self, device):
        self.device, self.queue, self.running = device, collections.deque(), threading.Lock()

    def allocate(self, nbytes):
        array = np.full(nbytes, POISON, np.uint8)
        memory = Memory(array)
        weakref.finalize(memory, self._free, array).atexit = False
        return Buffer(memory, array.ctypes.data, nbytes)

    def _free(self, array):
        """As torch's allocator, which respects the order of this stream and of no other."""
        if self.queue:
            self.queue.append(lambda: array.fill(POISON))
        else:
            array.fill(POISON)

    def upload(self, pinned, address, nbytes):
        self.device.counts["bytes up"] += nbytes
        self.queue.append(lambda: ctypes.memmove(address, pinned, nbytes))

    def download(self, address, pinned, nbytes):
        self.device.counts["bytes down"] += nbytes
        self.queue.append(lambda: ctypes.memmove(pinned, address, nbytes))

    def launch(self, kernel, thread_blocks, addresses):
        assert thread_blocks > 0
        self.device.counts.update(("launches", kernel))
        library, pointers = self.device.library, (ctypes.c_void_p * 3)(*addresses)

        def run():
            with _one_kernel_at_a_time:
                library.shim_launch(getattr(library, kernel), thread_blocks, KERNEL_THREADS, pointers)

        self.queue.append(run)

    def record(self):
        event = SimulatedEvent(self)
        self.queue.append(lambda: setattr(event, "reached", True))
        return event

    def wait(self, event):
        self.queue.append(event.synchronize)


class Gloo:
    def __init__(self, device, store, rank, size, seconds):
        import torch
        import torch.distributed as dist

        from psrt.cuda.collectives import BackendCollectives
        from psrt.torch._compat import NativeBackend

        self._device, self._tensor = device, lambda buffer: torch.from_numpy(buffer.owner.array)
        options = dist.ProcessGroupGloo._Options()
        options._timeout = datetime.timedelta(seconds=seconds)
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        self._collectives = BackendCollectives(NativeBackend(dist.ProcessGroupGloo(store, rank, size, options)))

    def _queue(self, stream, collective, *buffers):
        self._device.counts["collectives"] += 1
        tensors = [self._tensor(buffer) for buffer in buffers]
        stream.queue.append(lambda: collective(*tensors))

    def reduce_scatter(self, stream, rows, out):
        self._queue(stream, self._collectives.reduce_scatter, rows, out)

    def all_gather(self, stream, row, out):
        self._queue(stream, self._collectives.all_gather, row, out)

    def close(self, abort):
        self._collectives.close(abort)


class SimulatedGpu:
    def __init__(self, library, identity=0):
        self.library, self.identity = ctypes.CDLL(str(library)), identity
        self.counts = collections.Counter()
        self.current = SimulatedStream(self)  # what makes the gradients

    def stream(self):
        return SimulatedStream(self)

    def pinned(self, nbytes):
        self.counts["bytes pinned"] += nbytes
        array = np.full(nbytes, POISON, np.uint8)
        return Buffer(array, array.ctypes.data, nbytes), array.data

    def mark(self):
        return self.current.record()

    def collectives(self, store, rank, size, seconds):
        return Gloo(self, store, rank, size, seconds)
