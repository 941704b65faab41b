"""Loads and launches psrt's kernels through CuPy."""

from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from psrt._native import KERNEL_THREADS, KERNELS
from psrt.cuda.source import compiled


class Kernels:
    """Only psrt's own threads use it, so it need not restore their current GPU."""

    def __init__(self, index: int, architecture: str) -> None:
        """Compiles them, unless they are cached."""
        self._index, image = index, compiled(architecture)
        cupy.cuda.runtime.setDevice(index)
        module = cupy.cuda.Module()
        module.load(image)
        self._functions = {name: module.get_function(name) for name in KERNELS}

    def view_of(self, stream: Any) -> Any:
        """CuPy's handle on one of torch's streams."""
        cupy.cuda.runtime.setDevice(self._index)
        if hasattr(cupy.cuda.Stream, "from_external") and hasattr(stream, "__cuda_stream__"):
            return cupy.cuda.Stream.from_external(stream)
        return cupy.cuda.ExternalStream(stream.cuda_stream, self._index)

    def launch(self, stream: Any, kernel: str, thread_blocks: int, addresses: Sequence[int]) -> None:
        cupy.cuda.runtime.setDevice(self._index)
        self._functions[kernel]((thread_blocks,), (KERNEL_THREADS,), tuple(map(np.uint64, addresses)), 0, stream)
