"""The kernels' grids and arguments. However many tensors there are, each family of codecs takes one launch."""

import itertools
import struct
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from psrt._native import Format, Kind
from psrt.compression.direction import Memory
from psrt.cuda.channel import Channel
from psrt.cuda.device import Buffer, Stream

# csrc/cuda/job.h has the same.
THREADS, TILE = 512, 4096
NOT_FINITE, CORRUPT, _FLAG_BITS = 1, 2, 2
_JOB = struct.Struct("<13Q15I7f")
_LARGEST = float(np.finfo(np.float32).max)  # struct refuses what C++ rounds to infinity

DENSE = {dtype: Format(Kind[dtype]) for dtype in ("float16", "bfloat16", "float32")}
_FAMILIES = {
    **dict.fromkeys((Kind.float16, Kind.bfloat16, Kind.float32), "dense"),
    Kind.rotate: "rotate",
    Kind.grid: "grid",
    Kind.levels: "levels",
    **dict.fromkeys((Kind.onebit, Kind.sign, Kind.vote), "signs"),
    **dict.fromkeys((Kind.topk, Kind.randomk, Kind.threshold), "sparse"),
}
KERNELS = (
    *sorted({f"{verb}_{family}" for verb in ("encode", "decode") for family in _FAMILIES.values()}),
    "encode_ranges",
    "move_bytes",
)

Reports = NDArray[np.uint32]


def has_kernel(format: Format | None) -> bool:
    """For blocks of up to TILE elements."""
    return format is not None and format.kind in _FAMILIES


class State(NamedTuple):
    """fp32 arrays for a job's elements."""

    residual: Buffer | None = None
    next_residual: Buffer | None = None
    momentum: Buffer | None = None
    next_momentum: Buffer | None = None


class Job(NamedTuple):
    """Consecutive elements of one tensor, from a multiple of TILE on."""

    verb: str  # "encode", "decode", or "ranges", whose payload is what thc's blocks need
    format: Format
    dtype: str
    values: Buffer
    payload: Buffer  # an encoder leaves a block of variable length at the start of the most room that it could take
    first: int = 0
    stream: int = 0
    shared_stream: int = 0
    loss_scale: float = 1.0
    divisor: float = 1.0  # of what an encoder reads
    factor: float = 1.0  # on what a decoder writes
    state: State = State()
    factors: Memory = Memory()
    ranges: Buffer | None = None
    offsets: Buffer | None = None  # of the blocks of variable length that a decoder reads

    @property
    def length(self) -> int:
        return self.values.nbytes // (4 if self.dtype == "float32" else 2)

    @property
    def tiles(self) -> int:
        return -(-self.length // TILE)

    @property
    def kernel(self) -> str:
        return "encode_ranges" if self.verb == "ranges" else f"{self.verb}_{_FAMILIES[self.format.kind]}"

    def packed(self, first_tile: int) -> bytes:
        format, factors = self.format, self.factors
        block = TILE if format.block == 1 else format.block
        buffers = self.values, self.payload, self.offsets, self.ranges, *self.state
        reals = [format.threshold * float(np.float32(self.loss_scale)), self.divisor, factors.residual_factor]
        reals += [factors.momentum_factor, factors.look_ahead, factors.gain, self.factor]
        return _JOB.pack(
            *(buffer.address if buffer else 0 for buffer in buffers),
            *(self.first, self.length, self.stream, self.shared_stream, format.row_width),
            *(first_tile, Kind[self.dtype].value, format.kind.value, format.norm.value, block.bit_length() - 1),
            *(4 if self.verb == "ranges" else format.payload_bytes(block), format.mask_bytes),
            *(format.bits, format.passes, format.keep, format.levels),
            *(format.geometric, format.stochastic, format.rescaled, factors.clears_sent),
            *(real if abs(real) < _LARGEST else real * np.inf for real in reals),
        )


class Launched(NamedTuple):
    """Holds the jobs' memory, which must outlive the kernels."""

    jobs: Sequence[Job]
    starts: Sequence[int]
    reports: Buffer
    calls: Sequence[tuple[str, int, tuple[Buffer, ...]]]  # the kernel, its grid and its arguments

    def queue(self, stream: Stream) -> None:
        for kernel, grid, arguments in self.calls:
            stream.launch(kernel, grid, *arguments)

    def read(self, channel: Channel) -> list[Reports]:
        """A word for each tile of each job. The channel's stream must follow the kernels."""
        words = np.frombuffer(channel.download(self.reports), np.uint32)
        return [words[start : start + job.tiles] for job, start in zip(self.jobs, self.starts, strict=True)]


def launch(channel: Channel, jobs: Sequence[Job]) -> Launched:
    """Only queues. The jobs must not depend on each other."""
    by_kernel: dict[str, list[int]] = defaultdict(list)
    for number, job in enumerate(jobs):
        if job.length:
            by_kernel[job.kernel].append(number)
    starts, tables, grids = [0] * len(jobs), [], list[int]()
    for numbers in by_kernel.values():
        tiles = [jobs[number].tiles for number in numbers]
        firsts = [0, *itertools.accumulate(tiles[:-1])]
        for number, first in zip(numbers, firsts, strict=True):
            starts[number] = sum(grids) + first
        table = b"".join(jobs[number].packed(first) for number, first in zip(numbers, firsts, strict=True))
        owners = np.repeat(np.arange(len(numbers), dtype=np.uint32), tiles)
        tables += [[memoryview(table)], [owners.data.cast("B")]]
        grids.append(len(owners))
    uploaded, reports = channel.upload(tables), channel.stream.allocate(4 * sum(grids))
    calls = [
        (kernel, grid, (*uploaded[2 * i : 2 * i + 2], reports.part(4 * sum(grids[:i]), 4 * grid)))
        for i, (kernel, grid) in enumerate(zip(by_kernel, grids, strict=True))
    ]
    launched = Launched(jobs, starts, reports, calls)
    launched.queue(channel.stream)
    return launched


def flags(reports: Reports) -> int:
    return int(np.bitwise_or.reduce(reports)) & (NOT_FINITE | CORRUPT)


def leaves_gaps(format: Format) -> bool:
    return format.kind == Kind.threshold


def close_gaps(channel: Channel, encoded: Sequence[tuple[Job, Reports]]) -> tuple[Buffer, list[NDArray[np.int64]]]:
    """Joins payloads of variable length. Also returns, for each, where its tiles start and the last ends."""
    sizes = np.concatenate([reports for _, reports in encoded]).astype(np.int64) >> _FLAG_BITS
    edges = np.concatenate([[0], np.cumsum(sizes)])
    sources = [job.payload.address + job.format.payload_bytes(TILE) * np.arange(job.tiles) for job, _ in encoded]
    out = channel.stream.allocate(int(edges[-1]))
    if len(sizes):
        moves = np.stack([np.concatenate(sources), out.address + edges[:-1], sizes], axis=1)
        channel.stream.launch("move_bytes", len(moves), *channel.upload([[moves.data.cast("B")]]))
    firsts = [0, *itertools.accumulate(job.tiles for job, _ in encoded)]
    return out, [edges[first : end + 1] for first, end in itertools.pairwise(firsts)]


def block_offsets(format: Format, payload: memoryview, length: int) -> NDArray[np.uint64]:
    """For a framed format. It checks every header, which the kernels rely on. Raises ValueError."""
    offsets = np.empty(-(-length // format.block), np.uint64)
    format.locate_blocks(payload, length, offsets)
    return offsets
