"""The device seam without a GPU: the real kernel source under tests/native/cuda_shim.h, and Gloo in NCCL's place.

A stream runs as late as CUDA would allow: nothing happens until the host waits for it, or for a stream that does.
So a missing wait reads stale data, a pinned buffer that is reused early sends wrong bytes, and freed memory is poison.
simulated_torch.py does the same for torch's operations and collectives.
"""

import collections
import ctypes
import hashlib
import os
import subprocess
import threading
import weakref
from pathlib import Path

import numpy as np

from psrt._native import KERNEL_THREADS
from psrt.cuda.device import Buffer, NoKernels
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
        if not threading.current_thread().name.startswith("psrt"):
            self.stream.device.counts["waits of the script"] += 1
        self.reach()

    def reach(self):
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

    def upload(self, pinned, out):
        self._copy("bytes up", pinned.address, out.address, out.nbytes)

    def download(self, source, pinned):
        self._copy("bytes down", source.address, pinned.address, source.nbytes)

    def _copy(self, way, source, out, nbytes):
        self.device.counts[way] += nbytes
        self.queue.append(lambda: ctypes.memmove(out, source, nbytes))

    def launch(self, kernel, thread_blocks, addresses):
        assert thread_blocks > 0 and self.device.library
        if kernel in self.device.refused_kernels:
            raise RuntimeError("CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES")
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
        self.queue.append(event.reach)

    def as_current(self):
        from simulated_torch import OnStream

        return OnStream(self)


class SimulatedGpu:
    def __init__(self, library, identity=0):
        """Without a library, it is as if CuPy were missing."""
        self.library, self.identity = library and ctypes.CDLL(str(library)), identity
        self.counts, self.refused_kernels = collections.Counter(), set()
        self.current = SimulatedStream(self)  # what makes the gradients

    def load_kernels(self):
        if not self.library:
            raise NoKernels("CuPy is missing")

    def adopt_thread(self):
        pass

    def stream(self):
        return SimulatedStream(self)

    def pinned(self, nbytes):
        self.counts["bytes pinned"] += nbytes
        array = np.full(nbytes, POISON, np.uint8)
        return Buffer(array, array.ctypes.data, nbytes), array.data

    def mark(self):
        return self.current.record()

    def follow(self, event):
        """The script's own operations run at once, so the event cannot be left for later."""
        event.reach()

    def process_group(self, store, rank, size, seconds):
        from simulated_torch import LateGloo

        return LateGloo(self, store, rank, size, seconds)
