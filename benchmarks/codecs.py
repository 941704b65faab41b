"""Every codec's rate on one core, in GB/s of fp32 gradient and without feedback, beside memcpy and plain torch."""

import argparse
import time

import numpy as np
import torch

from benchmarks.plain_codecs import ENCODERS
from psrt import _native
from psrt.compression.arrays import bytes_of
from psrt.compression.registry import BUILT_IN
from psrt.planner.speeds import Work, codec_work

_SENDERS = 4
_PATIENCE_SECONDS = 0.25


def _seconds(work: Work) -> float:
    """The best of several runs, or of one that is slow."""
    times: list[float] = []
    while len(times) < 7 and sum(times) < _PATIENCE_SECONDS:
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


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
        encode, decode, fold = map(rate, codec_work(spec, x, out, _SENDERS))
        plain, tensor, decoders = ENCODERS[spec.partition(":")[0]], torch.from_numpy(x), []
        plain_encode = rate(lambda: decoders.append(plain(tensor)))  # noqa: B023
        cells = f"{encode:.1f} | {decode:.1f} | {encode / copy:.2f}, {decode / copy:.2f} | {fold:.1f}".replace(
            "nan", ""
        )
        print(f"| `{spec}` | {cells} | {plain_encode:.2f} | {rate(decoders[-1]):.2f} |", flush=True)


if __name__ == "__main__":
    main()
