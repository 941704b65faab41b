"""The Python time of a step on one rank: the real engine and GPU pipeline, on a device that does nothing.

Each local rank is a real process, and a real server answers them. The time is the CPU time of all of rank 0's Python
threads, with their native calls and system calls. Only the copies to and from pinned memory are counted apart.
Each bucket ends before the next begins, so no two share a task or a thread's wake-up.
"""

import argparse
import ctypes
import os
import statistics
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from psrt import _native, config
from psrt.compression.gpu_support import TILE
from psrt.compression.rules import applied_spec
from psrt.compression.spec import parse_spec
from psrt.cuda.device import Buffer
from psrt.cuda.pipeline import DeviceTensor, Pipeline
from psrt.protocol.messages import TensorSpec
from psrt.worker.engine import Engine, start
from psrt.worker.operation import Bucket, TensorList

SPECS = ["none", "rotate", "onebit", "topk", "thc"]
_LAYERS, _WARM_UP_STEPS = 24, 3


class Nothing:
    """An event, and a machine's collectives."""

    def synchronize(self) -> None: ...

    def reduce_scatter(self, stream: object, rows: Buffer, out: Buffer) -> None: ...

    def all_gather(self, stream: object, row: Buffer, out: Buffer) -> None: ...

    def close(self, abort: bool) -> None: ...


class NullStream:
    def __init__(self) -> None:
        self._has_uploaded = False

    def allocate(self, nbytes: int) -> Buffer:
        return Buffer(None, 1 << 40, nbytes)

    def upload(self, pinned: int, address: int, nbytes: int) -> None:
        self._has_uploaded = True

    def download(self, address: int, pinned: int, nbytes: int) -> None:
        """A stream that uploads gets back only reports and ranges, which must not be what it left in that buffer."""
        if self._has_uploaded:
            ctypes.memset(pinned, 0, nbytes)

    def launch(self, kernel: str, thread_blocks: int, addresses: Sequence[int]) -> None: ...

    def record(self) -> Nothing:
        return Nothing()

    def wait(self, event: object) -> None: ...


class NullDevice:
    def __init__(self, identity: int, word: int) -> None:
        """Every payload is `word`, over and over."""
        self.identity, self._word = identity, word

    def stream(self) -> NullStream:
        return NullStream()

    def pinned(self, nbytes: int) -> tuple[Buffer, memoryview]:
        array = np.full(nbytes // 4, self._word, np.uint32)
        return Buffer(array, array.ctypes.data, nbytes), array.data.cast("B")

    def mark(self) -> Nothing:
        return Nothing()

    def collectives(self, store: object, rank: int, size: int, seconds: float) -> Nothing:
        return Nothing()


def _buckets(spec: str, width: int, cap_bytes: float, least_bytes: int) -> list[tuple[TensorList, int, int]]:
    """A transformer's 288 gradients, in buckets that close once they are full. Each has its count and its bytes."""
    # Rows of whole blocks need no mask, so thc's headers stay aligned with the null device's words.
    shapes = [shape for n in (3, 1, 4, 4) for shape in ((n * width * width // TILE, TILE), (n * width,))]
    shapes += [(width,)] * 4
    buckets, tensors, nbytes = [], [], 0
    for number, shape in enumerate(everything := shapes * _LAYERS):
        length = int(np.prod(shape))
        applied = applied_spec(parse_spec(spec), "float32", length, least_bytes if len(shape) > 1 else np.inf)
        tensors.append(TensorSpec(f"{spec}/{number}", "float32", shape, "mean", applied))
        nbytes += 4 * length
        if nbytes >= cap_bytes or number == len(everything) - 1:
            buckets.append((TensorList(tensors), len(tensors), nbytes))
            tensors, nbytes = [], 0
    return buckets


_copying: defaultdict[str, float] = defaultdict(float)  # CPU seconds, by thread


def _counted_apart(copy: Callable[..., None]) -> Any:
    def timed(*arguments: object) -> None:
        started = time.thread_time()
        copy(*arguments)
        _copying[threading.current_thread().name] += time.thread_time() - started

    return timed


def _cpu_seconds() -> float:
    clocks = (time.pthread_getcpuclockid(thread.ident) for thread in threading.enumerate() if thread.ident)
    return sum(map(time.clock_gettime, clocks))


def _measure(engine: Engine, spec: str, options: argparse.Namespace) -> str:
    device = NullDevice(engine.config.local_rank, word=int(spec == "thc"))  # whose headers count ranks
    pipeline, python, copies = Pipeline(device, lambda: engine.core, Nothing), [], []
    buckets = _buckets(spec, options.width, options.bucket_mb * 2**20, engine.config.min_compress_bytes)
    steps = np.zeros(12 * _LAYERS, np.int64)
    for step in range(_WARM_UP_STEPS + options.steps):
        before, copied = _cpu_seconds(), sum(_copying.values())
        steps.fill(step)
        for tensors, count, nbytes in buckets:
            memory = Buffer(None, 1 << 41, nbytes)
            resident = DeviceTensor(pipeline, _native.Kind.float32, memory, memory, device.mark())
            engine.submit([request := Bucket(tensors, resident, 0, steps[:count], 1.0, spec != "none")])
            request.wait()
        spent = _cpu_seconds() - before
        copies.append(sum(_copying.values()) - copied)
        python.append(spent - copies[-1])
    pipeline.close(failed=False)
    milliseconds = [1000 * statistics.median(seconds[_WARM_UP_STEPS:]) for seconds in (python, copies)]
    return f"| {spec} | {len(buckets)} | {milliseconds[0]:.2f} | {milliseconds[1]:.2f} |"


def _work(options: argparse.Namespace) -> None:
    _native.copy = _counted_apart(_native.copy)
    _native.Program.write_input = _counted_apart(_native.Program.write_input)  # type: ignore[method-assign]
    engine = start(config.for_worker())
    lines = [_measure(engine, spec, options) for spec in options.specs]
    if engine.rank == 0:
        print(f"{12 * _LAYERS} tensors, {engine.size} local ranks, median of {options.steps} steps")
        print("| Codec | Buckets | Python, ms | Pinned copies, ms |", "|---" * 4 + "|", *lines, sep="\n")
    engine.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--specs", nargs="+", default=SPECS)
    parser.add_argument("--local-size", type=int, default=8)
    parser.add_argument("--width", type=int, default=512, help="of the transformer: 512 makes 76 M parameters")
    parser.add_argument("--bucket-mb", type=float, default=25, help="DDP's bucket_cap_mb")
    parser.add_argument("--steps", type=int, default=15)
    options = parser.parse_args()
    if os.environ.get("DMLC_ROLE") == "worker":
        return _work(options)
    job = [
        sys.executable,
        "-m",
        "psrt",
        "run",
        "--workers",
        "1",
        "--servers",
        "1",
        "--local-size",
        str(options.local_size),
    ]
    worker = [sys.executable, "-m", "benchmarks.null_device", *sys.argv[1:]]
    sys.exit(subprocess.call([*job, "--", *worker], env={**os.environ, "BYTEPS_FORCE_DISTRIBUTED": "1"}))


if __name__ == "__main__":
    main()
