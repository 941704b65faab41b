"""Every GPU kernel's rate without feedback, beside a device-to-device copy and plain torch."""

import argparse
import functools
from collections.abc import Callable, Iterator

import torch

from benchmarks.plain_codecs import ENCODERS
from psrt.compression.layout import Layout
from psrt.cuda.device import Device, buffer_of
from psrt.cuda.ring import PinnedRing
from psrt.cuda.timing import codec_seconds, seconds_of
from psrt.torch._runtime import residents

FIXED_RATE = ["fp16", "bf16", "rotate", "quant", "thc", "qsgd", "terngrad", "natural", "onebit", "efsignsgd", "signsgd"]
SPARSE = ["topk", "dgc", "threshold", "randomk"]
_ROW = 4096


def table(device: Device, place: torch.device, elements: int, repeats: int) -> Iterator[str]:
    """GB/s count bytes of fp32 gradient. "Of copy" counts all bytes read and written, on both sides."""

    def timed(work: Callable[[], object]) -> float:
        return seconds_of(work, lambda: device.mark().synchronize(), repeats)

    x = torch.randn(-(-elements // _ROW), _ROW, device=place) * 0.004  # about 1% passes the default threshold
    ring = PinnedRing(device, 2, 1 << 20)
    copy = timed(functools.partial(torch.empty_like(x).copy_, x))
    yield f"{x.nbytes / 2**20:g} MiB of fp32; a copy moves {2 * x.nbytes / copy / 1e9:.4g} GB/s, read and written\n"
    yield "| Codec | Encode, GB/s | Of copy | Over torch | Decode, GB/s | Of copy | Over torch |"
    yield "|---" * 7 + "|"
    for name in FIXED_RATE + SPARSE:
        layout = Layout("float32", tuple(x.shape), "mean", name)
        encode, decode, payload_bytes = codec_seconds(ring, layout, buffer_of(x), repeats)
        plain = timed(functools.partial(ENCODERS[name], x)), timed(ENCODERS[name](x))
        reads = 1 + layout.codec.per_rank, 1  # thc reads the gradient for its ranges too
        cells = [name]
        for seconds, plain_seconds, passes in zip((encode, decode), plain, reads, strict=True):
            share = (passes * x.nbytes + payload_bytes) / seconds / (2 * x.nbytes / copy)
            cells += [f"{x.nbytes / seconds / 1e9:.4g}", f"{share:.0%}", f"{plain_seconds / seconds:.3g}x"]
        yield f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--elements", type=int, default=1 << 26)
    parser.add_argument("--repeats", type=int, default=20)
    options, place = parser.parse_args(), torch.device(residents.DEVICE_TYPE, 0)
    (device := residents.open_device(place)).load_kernels()
    for line in table(device, place, options.elements, options.repeats):
        print(line, flush=True)


if __name__ == "__main__":
    main()
