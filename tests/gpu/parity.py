"""Compares the kernels with the CPU's codecs, bit for bit, on any device.

As a script it runs every case, so that a sanitizer can watch: on the shim's library if given one, or else on GPU 0.
"""

import argparse
from typing import NamedTuple

import numpy as np

from psrt import _native
from psrt._native import Format, Kind, Verb
from psrt.compression.arrays import bytes_of
from psrt.compression.gpu_support import TILE
from psrt.compression.layout import Contribution, Layout, Run
from psrt.cuda import steps
from psrt.cuda.ring import PinnedRing
from psrt.cuda.self_check import uploaded

DENSE = {dtype: Format(Kind[dtype]) for dtype in ("float16", "bfloat16", "float32")}
FLOAT32 = DENSE["float32"]
SPECS = [
    "none", "fp16", "bf16", "rotate", "rotate:bits=1,block=32", "rotate:bits=3,block=1024,passes=1",
    "rotate:bits=4,block=4096", "quant", "quant:bits=3,block=8,feedback=1", "quant:bits=8,block=4096", "qsgd",
    "qsgd:levels=1000,block=2048", "qsgd:levels=32767,block=16", "dithering:levels=4,partition=natural", "terngrad",
    "natural", "thc", "thc:bits=7,block=32", "thc:bits=1,block=4096", "onebit", "onebit:block=8", "onebit:block=4096",
    "efsignsgd", "efsignsgd:block=16", "signsgd", "topk", "topk:k=3,block=64,values=16", "topk:ratio=1,block=8",
    "topk:ratio=0.3,values=5,feedback=0", "topk:ratio=0.1,block=512,downlink=union", "dgc", "threshold",
    "threshold:threshold=1,values=4", "randomk", "randomk:ratio=0.3,values=8,block=64,rescale=1",
]  # fmt: skip
SHAPES = [(0,), (1,), (7,), (31,), (33,), (257,), (480, 1), (4095,), (1, 4097), (77, 131), (1367, 3), (2, 4101)]
VALUES = ["gaussian", "zero rows", "ties", "all sizes", "negative", "overflow", "zeros", "constant", "denormal", "huge"]
DTYPES = [*DENSE, *DENSE, *["float32"] * 5]
STREAM, SHARED_STREAM, LOSS_SCALE = 0xFEDCBA9876543210, 0x0123456789ABCDEF, 1.7


class Memory(NamedTuple):
    """As in csrc/cpu/kernels.h."""

    residual: object = None
    next_residual: object = None
    residual_factor: float = 1.0
    momentum: object = None
    next_momentum: object = None
    momentum_factor: float = 0.0
    look_ahead: float = 0.0
    gain: float = 1.0
    clears_sent: bool = False


class Launched:
    """Runs the jobs as one program, and closes the gaps that they leave with another."""

    def __init__(self, ring, jobs):
        self.ring, self.program, self._joined = ring, _native.JobList(jobs), None
        self.output = steps.output_of(ring, self.program)

    def flags(self, number):
        return self.program.flags(self.output, number)

    def joined(self, number):
        if not self._joined:
            joining = _native.Joining(self.program, self.output)
            self._joined = joining, steps.output_of(self.ring, joining)
        joining, payloads = self._joined
        start, length = joining.span(number)
        return payloads[start : start + length]


def values_of(kind, shape, random):
    x = random.standard_normal(shape, np.float32)
    if kind == "zero rows":
        x[random.random(len(x)) < 0.5] = random.choice([0.0, -0.0])
    elif kind == "overflow" and x.size:
        x.flat[random.integers(x.size, size=2)] = random.choice([np.inf, -np.inf, np.nan])
    elif kind == "all sizes":
        x *= np.logspace(-44, 37, x.size, dtype=np.float32).reshape(shape)
    scaled = {"ties": x.round(), "negative": -abs(x), "zeros": np.zeros_like(x), "constant": np.full_like(x, 0.3)}
    if kind in ("denormal", "huge"):
        x = x.clip(-1, 1) * np.float32(1e-39 if kind == "denormal" else 3.4e38)
    return scaled.get(kind, x).reshape(-1)


def converted(source, format, out_format, length, **round):
    out = np.empty(out_format.payload_bytes(length), np.uint8).data
    first, stream = round.pop("first", 0), round.pop("stream", 0)
    return out[: _native.transcode([(source, 1, format, stream)], 1, out, out_format, 0, first, length, **round)]


def assert_same_floats(got, expected, dtype, what):
    """A GPU makes other NaNs than a CPU."""
    length = len(expected) // DENSE[dtype].payload_bytes(1)
    got, expected = (np.frombuffer(converted(x, DENSE[dtype], FLOAT32, length), np.float32) for x in (got, expected))
    same = (got.view(np.uint32) == expected.view(np.uint32)) | (np.isnan(got) & np.isnan(expected))
    assert same.all(), f"{what}: elements {np.flatnonzero(~same)[:5]} are {got[~same][:5]}, not {expected[~same][:5]}"


class Case:
    """One job of a launch. Every buffer is an allocation of its own, so that a sanitizer sees any overrun."""

    def __init__(self, ring, spec, shape, kind, dtype, number):
        self.ring, self.dtype, self.what = ring, dtype, f"{spec} of {kind} {dtype} {shape}"
        random = np.random.default_rng(number)
        self.layout = Layout("float32", shape, "sum" if spec.startswith("thc") and number % 2 else "mean", spec)
        self.format, self.length = self.layout.up.format, self.layout.length
        self.skew = number % 3 * DENSE[dtype].payload_bytes(1)  # a gradient can lie anywhere in a bucket
        self.first = TILE * (number % 4) * 100_003 * (not spec.startswith("thc"))
        self.divisor = 1 if number % 2 else 3
        self.x = converted(bytes_of(values_of(kind, shape, random)), FLOAT32, DENSE[dtype], self.length)
        self.ranges = None
        if spec.startswith("thc"):
            self.ranges = np.empty(-(-self.length // self.format.block), np.float32)
            wide = converted(self.x, DENSE[dtype], FLOAT32, self.length)
            _native.grid_ranges(self.format, wide, self.length, SHARED_STREAM, self.ranges)
        self.round = {"shared_stream": SHARED_STREAM, "ranges": self.ranges, "loss_scale": LOSS_SCALE}
        old, new = random.standard_normal((2, self.length), np.float32), np.empty((2, self.length), np.float32)
        self.memory = [
            Memory(),
            Memory(),
            Memory(None, new[0]),
            Memory(old[0], new[0], 0.7),
            Memory(old[0], new[0], 1.0, old[1], new[1], 0.9, 0.0, 1.0, True),
            Memory(old[0], None, 2.0, None, new[1], 0.9, 0.9, 0.1),
            Memory(None, None, 1.0, old[1], new[1], 0.5, 0.5),
        ][number % 7]

    def on_device(self, data, skew=0):
        if data is None:
            return None
        data = bytes_of(data) if isinstance(data, np.ndarray) else data
        return uploaded(self.ring, memoryview(bytes(skew) + bytes(data))).part(skew, len(data))

    def job(self, verb, format, values, payload, offsets=None, state=(None,) * 4, **fields):
        """The case holds its memory until its next job."""
        self.values, self.payload, self.state = self.on_device(values, self.skew), payload, state
        self.tables = self.on_device(self.ranges), self.on_device(offsets)
        ranges, offsets, *state = (buffer.address if buffer else 0 for buffer in (*self.tables, *state))
        head = verb, format, Kind[self.dtype], self.values.address, self.length, payload.address
        streams = self.first, STREAM, SHARED_STREAM, LOSS_SCALE
        return _native.Job(*head, *streams, ranges=ranges, offsets=offsets, state=state, **fields)

    def encoder(self):
        memory, payload = self.memory, self.ring.stream.allocate(self.format.payload_bytes(self.length))
        arrays = memory.residual, memory.next_residual, memory.momentum, memory.next_momentum
        state, factors = [self.on_device(array) for array in arrays], (memory.residual_factor, *memory[5:])
        return self.job(Verb.encode, self.format, self.x, payload, divisor=self.divisor, state=state, factors=factors)

    def on_cpu(self, memory=None, stream=STREAM):
        out = np.empty(self.format.payload_bytes(self.length), np.uint8).data
        source, span = [(self.x, 1.0, DENSE[self.dtype], 0)], (self.first, self.length)
        return out[
            : _native.transcode(source, self.divisor, out, self.format, stream, *span, memory=memory, **self.round)
        ]

    def decoded(self, payload, format, dtype):
        return converted(payload, format, DENSE[dtype], self.length, first=self.first, stream=STREAM, **self.round)

    def check_encoded(self, launched, number):
        got = launched.joined(number) if self.format.kind == Kind.threshold else self.ring.download(self.payload)
        expected = self.on_cpu(self.memory)
        if got != expected:
            decoded = [self.decoded(payload, self.format, "float32") for payload in (got, expected)]
            assert np.isnan(np.frombuffer(decoded[1], np.float32)).any(), f"{self.what}: the payloads differ"
            assert_same_floats(*decoded, "float32", self.what)
        for slot, buffer in (("next_residual", self.state[1]), ("next_momentum", self.state[3])):
            if buffer:
                expected = bytes_of(getattr(self.memory, slot))
                assert_same_floats(self.ring.download(buffer), expected, "float32", f"{slot} of {self.what}")

    def decoder(self):
        """Of what a server makes of two machines' payloads."""
        down, result = self.layout.down, np.empty(self.layout.down.total_bytes, np.uint8).data
        parts = [Contribution(self.on_cpu(stream=machine), 1 + 20 * machine, machine) for machine in range(2)]
        self.result = result[: self.layout.fold(Run("x", 0, 0, self.layout.chunks), parts, 22, result)]
        offsets = np.empty(-(-self.length // down.format.block), np.uint64) if down.format.framed else None
        if down.format.framed:
            down.format.locate_blocks(self.result, self.length, offsets)
        payload, blank = self.on_device(self.result), memoryview(b"\x55" * len(self.x))
        return self.job(Verb.decode, down.format, blank, payload, offsets=offsets)

    def check_decoded(self, launched, number):
        expected = self.decoded(self.result, self.layout.down.format, self.dtype)
        assert_same_floats(self.ring.download(self.values), expected, self.dtype, f"decoding {self.what}")
        finite = _native.all_finite(DENSE[self.dtype], expected)
        assert launched.flags(number) == (0 if finite else _native.NOT_FINITE_FLAG)

    def range_finder(self):
        return self.job(Verb.ranges, self.format, self.x, self.ring.stream.allocate(self.ranges.nbytes))

    def check_ranges(self, *_):
        assert_same_floats(self.ring.download(self.payload), bytes_of(self.ranges), "float32", self.what)


def compare(device, spec, count):
    """The first `count` cases, in an order that soon covers every shape, kind of value, dtype and state."""
    ring, start = PinnedRing(device, 3, 10_000), 11 * SPECS.index(spec)
    cases = [
        Case(ring, spec, SHAPES[n % 12], VALUES[(n + n // 60) % 10], DTYPES[n % 11], n)
        for n in range(start, start + count)
    ]
    stages = [(Case.encoder, Case.check_encoded), (Case.decoder, Case.check_decoded)]
    for make, check in stages + [(Case.range_finder, Case.check_ranges)] * spec.startswith("thc"):
        launched = Launched(ring, [make(case) for case in cases])
        for number, case in enumerate(cases):
            check(case, launched, number)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--library")
    parser.add_argument("--cases", type=int, default=120, help="for each spec")
    options = parser.parse_args()
    if options.library:
        from simulated import SimulatedGpu

        device = SimulatedGpu(options.library)
    else:
        from rig import rig_for

        device = rig_for(0).open()
    for spec in SPECS:
        compare(device, spec, options.cases)
    print(f"{len(SPECS) * options.cases} cases agree with the CPU")


if __name__ == "__main__":
    main()
