"""Encodes and decodes a sample on the device, and compares every byte with the CPU's."""

import numpy as np

from psrt import _native
from psrt._native import Format, Job, JobList, Kind, Verb
from psrt.compression.arrays import bytes_of
from psrt.compression.layout import Contribution, Layout, Run, layout_of
from psrt.cuda import second_moment, steps
from psrt.cuda.device import Buffer
from psrt.cuda.ring import PinnedRing

_SHAPE = 77, 131  # several tiles, of which the last is short, and rows that straddle blocks
_STREAM, _SHARED_STREAM = 0xFEDCBA9876543210, 0x0123456789ABCDEF
_KINDS_OF_CODEC = (
    "none",
    "fp16",
    "bf16",
    "rotate",
    "quant",
    "thc",
    "qsgd",
    "onebit",
    "signsgd",
    "topk",
    "threshold",
    "randomk",
)
ONE_OF_EACH_KIND = [(spec, dtype) for spec in _KINDS_OF_CODEC for dtype in ("float32", "bfloat16", "float16")]


def uploaded(ring: PinnedRing, data: memoryview) -> Buffer:
    out = ring.stream.allocate(len(data))
    ring.upload(lambda start, pinned: _native.copy(data[start : start + len(pinned)], pinned), out)
    return out


class _Trial:
    def __init__(self, ring: PinnedRing, layout: Layout, dtype: str) -> None:
        self._ring, self._layout, self._dense = ring, layout, Format(Kind[dtype])
        x, self._residual = np.random.default_rng(0).standard_normal((2, layout.length), np.float32)
        x.reshape(_SHAPE)[::5] = 0
        self._ranges = np.zeros(-(-layout.length // layout.up.format.block), np.float32)
        self._x = self._on_cpu(bytes_of(x), Format(Kind.float32), self._dense)
        if layout.codec.per_rank:
            wide = np.frombuffer(self._on_cpu(self._x, self._dense, Format(Kind.float32)), np.float32)
            _native.grid_ranges(layout.up.format, wide, layout.length, _SHARED_STREAM, self._ranges)
        self._values, self._device_ranges = uploaded(ring, self._x), uploaded(ring, bytes_of(self._ranges))

    def _on_cpu(
        self, data: memoryview, source: Format, wanted: Format, next_residual: np.ndarray | None = None
    ) -> memoryview:
        length = self._layout.length
        out = _native.new_buffer(wanted.payload_bytes(length))
        memory = None if next_residual is None else (self._residual, next_residual, 1, None, None, 0, 0, 1, False)
        sources, round = [(data, 1.0, source, _STREAM)], (_SHARED_STREAM, self._ranges, 1.0, memory)
        return out[: _native.transcode(sources, 1, out, wanted, _STREAM, 0, length, *round)]

    def _on_device(
        self, verb: Verb, format: Format, payload: int | memoryview, state: tuple[int, int] = (0, 0)
    ) -> tuple[JobList, memoryview]:
        place = self._dense.kind, self._values.address, self._layout.length, payload, 0, _STREAM, _SHARED_STREAM
        program = JobList([Job(verb, format, *place, ranges=self._device_ranges.address, state=(*state, 0, 0))])
        return program, steps.output_of(self._ring, program)

    def finds_ranges(self) -> bool:
        if not self._layout.codec.per_rank:
            return True
        found = self._ring.stream.allocate(self._ranges.nbytes)
        self._on_device(Verb.ranges, self._layout.up.format, found.address)
        return self._ring.download(found) == bytes_of(self._ranges)

    def encodes(self) -> bool:
        """With error feedback, of which encoding without it is a part."""
        ring, format, next_residual = self._ring, self._layout.up.format, np.zeros_like(self._residual)
        self._payload = self._on_cpu(self._x, self._dense, format, next_residual)
        room = ring.stream.allocate(format.payload_bytes(self._layout.length))
        old, new = uploaded(ring, bytes_of(self._residual)), ring.stream.allocate(next_residual.nbytes)
        program, output = self._on_device(Verb.encode, format, room.address, (old.address, new.address))
        if ring.download(new) != bytes_of(next_residual):  # first, since a join trusts the encoder's report
            return False
        if format.kind != Kind.threshold:
            return ring.download(room) == self._payload
        joining = _native.Joining(program, output)
        return steps.output_of(ring, joining)[: joining.span(0)[1]] == self._payload

    def decodes(self) -> bool:
        layout, result = self._layout, _native.new_buffer(self._layout.down.total_bytes)
        result = result[
            : layout.fold(Run("sample", 0, 0, layout.chunks), [Contribution(self._payload, 1, 0)], 1, result)
        ]
        program, output = self._on_device(Verb.decode, layout.down.format, result)
        is_same = self._ring.download(self._values) == self._on_cpu(result, layout.down.format, self._dense)
        return is_same and not program.flags(output, 0)

    def decodes_pair(self) -> bool:
        if not self._layout.native.pairs:
            return True
        format, length, expected = self._layout.up.format, self._layout.length, _native.new_buffer(len(self._x))
        sources = [(self._payload, 2.0, format, _STREAM), (self._payload, 1.0, format, _SHARED_STREAM)]
        _native.transcode(sources, 3, expected, self._dense, 0, 0, length)
        place = format, self._dense.kind, self._values.address, length, self._payload, 0
        jobs = [
            Job(verb, *place, stream, divisor=3, factors=(1, 0, 0, weight, False))
            for verb, (_, weight, _, stream) in zip((Verb.decode_pair, Verb.second_of_pair), sources, strict=True)
        ]
        steps.output_of(self._ring, JobList(jobs))
        return self._ring.download(self._values) == expected

    def denoises(self) -> bool:
        format, wide = self._layout.up.format, Format(Kind.float32)
        if format.kind != Kind.rotate:
            return True
        narrow = self._on_cpu(bytes_of(np.square(self._residual)), wide, self._dense)
        gradient, moment = (np.frombuffer(self._on_cpu(x, self._dense, wide), np.float32) for x in (self._x, narrow))
        rule = self._layout.length // format.block * format.block, format.block, 0.1 / format.block, 0.3 / format.block
        _native.denoise([(gradient.ctypes.data, moment.ctypes.data, *rule)])
        values, moments = uploaded(self._ring, self._x), uploaded(self._ring, narrow)
        steps.output_of(self._ring, second_moment.program(self._dense.kind, [(values.address, moments.address, *rule)]))
        return self._ring.download(moments) == self._on_cpu(bytes_of(moment), wide, self._dense)


def fault_of(ring: PinnedRing, spec: str, dtype: str) -> str:
    """Empty if the kernels of the codec do as the CPU does."""
    try:
        trial = _Trial(ring, layout_of(dtype, _SHAPE, "mean", spec), dtype)
        for verb, check in (
            ("measures", trial.finds_ranges),
            ("encodes", trial.encodes),
            ("decodes", trial.decodes),
            ("averages", trial.decodes_pair),
            ("corrects", trial.denoises),
        ):
            if not check():
                return f"the GPU {verb} a sample of {dtype} for {spec} differently from the CPU"
    except Exception as error:  # CUDA and CuPy have many kinds
        return f"the GPU's kernels for {spec} failed with {described(error)}"
    return ""


def described(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
