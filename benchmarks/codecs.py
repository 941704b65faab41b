"""Every codec's rate on one core, in GB/s of fp32 gradient and without feedback, beside memcpy and plain torch."""

import argparse
import time
from collections.abc import Callable

import numpy as np
import torch

from benchmarks.plain_codecs import ENCODERS
from psrt import _native
from psrt._native import Kind, Product
from psrt.compression.direction import bytes_of
from psrt.compression.layout import Contribution, Layout, Run
from psrt.compression.plugin import Floats
from psrt.compression.registry import BUILT_IN
from psrt.compression.streams import EVERYONE
from psrt.compression.summable import PowerSgd

_SENDERS = 4
_PATIENCE_SECONDS = 0.25

Work = Callable[[], object]


def _seconds(work: Work) -> float:
    """The best of several runs, or of one that is slow."""
    times: list[float] = []
    while len(times) < 7 and sum(times) < _PATIENCE_SECONDS:
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


def _low_rank_work(codec: PowerSgd, x: Floats, out: Floats) -> tuple[Work, Work, None]:
    matrix = codec.matrix(x.shape)
    assert matrix is not None
    rows, columns, rank = matrix
    left, right = np.empty((rank, rows), np.float32), x[:rank].copy()

    def encode() -> None:
        _native.orthonormalise(right, rank, columns)
        _native.multiply(Product.left, x, left, right, *matrix)
        _native.orthonormalise(left, rank, rows)
        _native.multiply(Product.right, x, left, right, *matrix)

    return encode, lambda: _native.multiply(Product.matrix, out, left, right, *matrix), None


def _work(spec: str, x: Floats, out: Floats) -> tuple[Work, Work, Work | None]:
    """A worker's encode and decode, and a server's fold."""
    layout = Layout("float32", x.shape, "mean", spec)
    if isinstance(layout.codec, PowerSgd):
        return _low_rank_work(layout.codec, x, out)
    grid = layout.up.format if layout.up.format and layout.up.format.kind == Kind.grid else None
    run = Run("x", 0, 0, layout.chunks, ranges=np.empty(x.size // grid.block, np.float32) if grid else None)

    def encode(values: Floats, payload: memoryview, sender: int = 0) -> int:
        if grid and run.ranges is not None:
            _native.grid_ranges(grid, values, values.size, layout.stream(run, EVERYONE), run.ranges)
        return layout.encode(run, [bytes_of(values)], sender, payload)

    buffers = [np.ones(layout.up.total_bytes, np.uint8).data for _ in range(_SENDERS + 1)]
    parts = [Contribution(b[: encode(np.roll(x, s, 0), b, s)], 1, s) for s, b in enumerate(buffers[1:])]
    result = np.ones(layout.down.total_bytes, np.uint8).data
    length = layout.fold(run, parts, _SENDERS, result)
    return (
        lambda: encode(x, buffers[0]),
        lambda: layout.decode(run, result[:length], bytes_of(out)),
        lambda: layout.fold(run, parts, _SENDERS, result),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("specs", nargs="*", default=[*BUILT_IN, "rotate:bits=1", "rotate:bits=4", "quant:bits=8"])
    parser.add_argument("--mib", type=int, default=64)
    options = parser.parse_intermixed_args()
    torch.set_num_threads(1)
    x = np.random.default_rng(0).standard_normal((64 * options.mib, 4096), np.float32) / np.float32(
        258
    )  # 1% exceed 0.01
    out = x.copy()

    def rate(work: Work | None) -> float:
        return x.nbytes / 1e9 / _seconds(work) if work else float("nan")

    copy = rate(lambda: _native.copy(bytes_of(x), bytes_of(out)))
    print(f"{options.mib} MiB, {_native.simd_level()}; memcpy {copy:.1f} GB/s; a fold takes {_SENDERS} payloads\n")
    print("| Codec | Encode | Decode | Against memcpy | Fold | torch encode | torch decode |\n" + "|---" * 7 + "|")
    for spec in options.specs:
        encode, decode, fold = map(rate, _work(spec, x, out))
        plain, tensor, decoders = ENCODERS[spec.partition(":")[0]], torch.from_numpy(x), []
        plain_encode = rate(lambda: decoders.append(plain(tensor)))  # noqa: B023
        cells = f"{encode:.1f} | {decode:.1f} | {encode / copy:.2f}, {decode / copy:.2f} | {fold:.1f}".replace(
            "nan", ""
        )
        print(f"| `{spec}` | {cells} | {plain_encode:.2f} | {rate(decoders[-1]):.2f} |", flush=True)


if __name__ == "__main__":
    main()
