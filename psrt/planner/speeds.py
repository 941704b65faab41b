"""Codecs' speeds and errors: measured on this CPU, or assumed."""

import time
from collections.abc import Callable

import numpy as np

from psrt import _native
from psrt._native import Kind, Product
from psrt.compression.arrays import Floats, bytes_of
from psrt.compression.layout import Contribution, Layout, Run
from psrt.compression.streams import EVERYONE
from psrt.compression.summable import PowerSgd
from psrt.planner.profile import CodecFacts, Speed

_SAMPLE_SHAPE = 512, 1024
_REPEATS = 3
_GPU_CAST, _GPU_CODEC = Speed(300e9, 300e9), Speed(100e9, 100e9)

# For a profile that has no speeds of its own. The CPU's are a core's with AVX2; the GPU's are guesses for a V100.
ASSUMED = {
    "none": CodecFacts(0.0, Speed(8e9, 8e9)),
    "fp16": CodecFacts(4.3e-8, Speed(8e9, 8e9), _GPU_CAST),
    "bf16": CodecFacts(2.8e-6, Speed(8e9, 8e9), _GPU_CAST),
    "quant:bits=8": CodecFacts(9.7e-5, Speed(3e9, 6e9), _GPU_CODEC),
    "rotate:bits=4": CodecFacts(0.019, Speed(2e9, 4e9), _GPU_CODEC),
    "rotate:bits=3": CodecFacts(0.071, Speed(2e9, 4e9), _GPU_CODEC),
    "rotate": CodecFacts(0.28, Speed(3e9, 4e9), _GPU_CODEC),
    "rotate:bits=1,downlink=rotate": CodecFacts(0.78, Speed(3e9, 4e9), _GPU_CODEC),
    "rotate:bits=1": CodecFacts(1.47, Speed(3e9, 4e9), _GPU_CODEC),
}

Work = Callable[[], object]


def _low_rank_work(codec: PowerSgd, x: Floats, out: Floats) -> tuple[Work, Work, None]:
    matrix = codec.matrix(x.shape) or (*x.shape, min(x.shape))
    rows, columns, rank = matrix
    left, right = np.empty((rank, rows), np.float32), x[:rank].copy()

    def encode() -> None:
        _native.orthonormalise(right, rank, columns)
        _native.multiply(Product.left, x, left, right, *matrix)
        _native.orthonormalise(left, rank, rows)
        _native.multiply(Product.right, x, left, right, *matrix)

    return encode, lambda: _native.multiply(Product.matrix, out, left, right, *matrix), None


def codec_work(spec: str, x: Floats, out: Floats, senders: int) -> tuple[Work, Work, Work | None]:
    """A worker's encode and decode, and a server's fold, of the matrix `x`. The decode writes to `out`."""
    layout = Layout("float32", x.shape, "mean", spec)
    if isinstance(layout.codec, PowerSgd):
        return _low_rank_work(layout.codec, x, out)
    grid = layout.up.format if layout.up.format.kind == Kind.grid else None
    run = Run("x", 0, 0, layout.chunks, ranges=np.empty(x.size // grid.block, np.float32) if grid else None)

    def encode(values: Floats, payload: memoryview, sender: int = 0) -> int:
        if grid and run.ranges is not None:
            _native.grid_ranges(grid, values, values.size, layout.stream(run, EVERYONE), run.ranges)
        return layout.encode(run, [bytes_of(values)], sender, payload)

    buffers = [np.ones(layout.up.total_bytes, np.uint8).data for _ in range(senders + 1)]
    parts = [Contribution(b[: encode(np.roll(x, s, 0), b, s)], 1, s) for s, b in enumerate(buffers[1:])]
    result = np.ones(layout.down.total_bytes, np.uint8).data
    length = layout.fold(run, parts, senders, result)
    return (
        lambda: encode(x, buffers[0]),
        lambda: layout.decode(run, result[:length], bytes_of(out)),
        lambda: layout.fold(run, parts, senders, result),
    )


def _cpu_seconds(work: Work) -> float:
    """The thread's own time, which other processes on its core do not lengthen."""
    times = []
    for _ in range(_REPEATS):
        started = time.thread_time()
        work()
        times.append(time.thread_time() - started)
    return max(sorted(times)[_REPEATS // 2], 1e-6)


def measure(spec: str) -> CodecFacts:
    x = np.random.default_rng(0).standard_normal(_SAMPLE_SHAPE, np.float32)
    out = np.zeros_like(x)
    encode, decode, _ = codec_work(spec, x, out, senders=1)
    speed = Speed(x.nbytes / _cpu_seconds(encode), x.nbytes / _cpu_seconds(decode))
    if spec in ASSUMED:
        return CodecFacts(ASSUMED[spec].error, speed)
    return CodecFacts(float(np.mean(np.square(out - x, dtype=np.float64))), speed)
