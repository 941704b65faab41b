"""How a tensor divides into chunks, and the byte work on a run of them."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from psrt import _native
from psrt.compression.codec import DENSE, MOMENTUM, RESIDUAL, STEADY, Use
from psrt.compression.direction import FLOAT32, Direction, Memory, Source, bytes_of, plugin_source, plugin_transcode
from psrt.compression.plugin import Floats
from psrt.compression.spec import parse_spec
from psrt.compression.state import RoundState
from psrt.compression.streams import EVERYONE, SERVER, stream_key
from psrt.compression.summable import PowerSgd

CHUNK_ELEMENTS = 4096
COPY_CHUNK_BYTES = 16384
MAX_TENSOR_BYTES = 1 << 37

# These two move a tensor's residual from and to the servers that own its chunks, as fp32.
FETCH, STORE = "fetch", "store"

FLOATS = ("float16", "bfloat16", "float32", "float64")
_INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
_COMPLEX = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}
_ITEM_BYTES = {name: int(name.lstrip("bfloatuin")) // 8 for name in FLOATS + _INTEGERS}

# (native operation, by dtype family). "copy" merges bytes that are zero on all ranks but one.
_FLOAT_OPS = {"sum": "sum", "mean": "sum", "prod": "prod", "min": "min", "max": "max"}
_INTEGER_OPS = {op: op for op in ("sum", "prod", "min", "max", "band", "bor", "bxor")}
_BOOL_OPS = {**_INTEGER_OPS, "sum": "max"}
_COMPLEX_OPS = {"sum": "sum", "mean": "sum"}


class Run(NamedTuple):
    """Consecutive chunks of one round of one tensor."""

    name: str
    step: int
    first: int
    end: int
    state: RoundState | None = None  # the sender's
    loss_scale: float = 1.0
    ranges: Floats | None = None  # thc's


class Contribution(NamedTuple):
    payload: memoryview
    ranks: int  # how many ranks the machine reduced into it
    machine: int


def _carrier(dtype: str, op: str) -> tuple[str, int, str]:
    """The native dtype that carries `dtype`, how many of it make an element, and the native operation."""
    if op == "copy" and dtype == "bytes":
        return "uint8", 1, "bor"
    if op in (FETCH, STORE) and dtype in FLOATS:
        return "float32", 1, "sum"
    for names, carrier, parts, ops in (
        (FLOATS, dtype, 1, _FLOAT_OPS),
        (_INTEGERS, dtype, 1, _INTEGER_OPS),
        (("bool",), "uint8", 1, _BOOL_OPS),
        (_COMPLEX, _COMPLEX.get(dtype, ""), 2, _COMPLEX_OPS),
    ):
        if dtype in names and op in ops:
            return carrier, parts, ops[op]
    raise ValueError(f"psrt cannot take the {op} of {dtype} tensors")


class Layout:
    def __init__(self, dtype: str, shape: tuple[int, ...], op: str, spec: str, phase: int = STEADY) -> None:
        carrier, parts, native_op = _carrier(dtype, op)
        self.item_bytes = _ITEM_BYTES[carrier]
        if min(shape, default=0) < 0 or math.prod(shape) * parts * self.item_bytes > MAX_TENSOR_BYTES:
            raise ValueError(f"a tensor of shape {shape} exceeds the limit of {MAX_TENSOR_BYTES >> 30} GiB")
        self.length = math.prod(shape) * parts
        self.dense_bytes = self.length * self.item_bytes
        self.codec, self.phase = parse_spec(spec), phase
        self.carries_floats = dtype in FLOATS and native_op == "sum"
        self.counts_steps = self.codec.spec != "none"
        if self.counts_steps and not self.carries_floats:
            raise ValueError(f"only sums and means of real floating-point tensors can be compressed with {spec}")
        self._key = dtype, shape, op, spec
        self._dense_format = _native.Format(_native.Kind[carrier]) if carrier in FLOATS else None
        self._dtype, self._op = _native.Dtype[carrier], _native.Op[native_op]
        self._averages, self.moves_state = op == "mean", op in (FETCH, STORE)

        # Chunks and their owners are those of the steady phase throughout, so that no residual has to move.
        steady = self._formats(STEADY)
        blocks = [format.block for format in steady if format]
        self.chunk_length = COPY_CHUNK_BYTES if op == "copy" else max([CHUNK_ELEMENTS, *blocks])
        self.placement_bytes = steady[0].payload_bytes(self.chunk_length) if steady[0] else 4 * CHUNK_ELEMENTS
        # An empty tensor has a chunk too, so that ranks that disagree about it still meet.
        self.chunks = max(1, -(-self.length // self.chunk_length))

        up, down = self._formats(DENSE if self.moves_state else phase)
        sizes = self.item_bytes, self.length, self.chunk_length
        self._plain = Direction(self._dense_format, *sizes)
        self.up = Direction(up, *sizes, self.codec) if up else self._plain
        self.down = Direction(down, *sizes, self.codec.downlink) if down else self._plain
        wider = max(self.up, self.down, key=lambda direction: direction.chunk_bytes)
        # The most that chunks weigh in either direction, which is what windows count.
        self.chunk_bytes, self.payload_bytes = wider.chunk_bytes, wider.most_bytes
        self.dense_bytes_of = self._plain.most_bytes
        self._seed = self.codec.values["seed"]
        factored = isinstance(self.codec, PowerSgd) and phase != DENSE and self.codec.matrix(shape)
        self.lossy = bool(up or down or factored)
        self.total_bytes = 4 * factored[2] * (factored[0] + factored[1]) if factored else self.up.total_bytes

    def _formats(self, phase: int) -> tuple[_native.Format | None, _native.Format | None]:
        if phase == DENSE:
            return None, None
        codec, (dtype, shape, *_) = self.codec, self._key
        up = codec.format(Use(dtype, shape, phase, codec.worker_feedback, downlink=False))
        return up, codec.downlink.format(Use(dtype, shape, phase, codec.server_feedback, downlink=True))

    def in_phase(self, phase: int) -> "Layout":
        return self if phase == self.phase or not self.counts_steps else layout_of(*self._key, phase)

    def at(self, step: int) -> "Layout":
        return self.in_phase(self.codec.phase(step)) if self.counts_steps else self

    def dense(self, values: memoryview, first: int, end: int) -> memoryview:
        """The bytes of a whole dense tensor that chunks `first` to `end` cover."""
        stride = self.chunk_length * self.item_bytes
        return values[first * stride : end * stride]

    def chunks_covering(self, start_byte: int, end_byte: int) -> tuple[int, int]:
        stride = self.chunk_length * self.item_bytes
        return (start_byte // stride, -(-end_byte // stride)) if end_byte > start_byte else (0, 0)

    def is_finite(self, dense: memoryview) -> bool:
        return self._dense_format is None or _native.all_finite(self._dense_format, dense)

    def reduce(self, sources: Sequence[memoryview], out: memoryview) -> None:
        """Combines the dense values of a machine's ranks, exactly."""
        if len(sources) == 1:
            _native.copy(sources[0], out)
        else:
            divisor = len(sources) if self._averages else 1
            _native.reduce(self._dtype, self._op, [(source, 1.0) for source in sources], divisor, out)

    def encode(self, run: Run, sources: Sequence[memoryview], machine: int, out: memoryview) -> int:
        """Combines the dense values of a machine's ranks into that machine's payload, and returns its length."""
        if self.up is self._plain and run.state is None:
            self.reduce(sources, out)
            return len(out)
        inputs = [(source, 1.0, self._plain.native, 0) for source in sources]
        memory = self._worker_memory(run) if run.state else None
        return self._transcode(
            run, inputs, self._plain, len(sources) if self._averages else 1, out, self.up, machine, memory
        )

    def fold(self, run: Run, parts: Sequence[Contribution], ranks: int, out: memoryview) -> int:
        """Combines the machines' payloads, in the order given, into the result's payload, and returns its length."""
        averages, divisor = self._averages, ranks if self._averages else 1
        if self.moves_state:
            self._move_state(run, parts, out)
        elif self.lossy:
            way, seed, name, step = self.up, self._seed, run.name, run.step
            inputs = [
                (payload, float(count) if averages else 1.0, way.native, stream_key(seed, name, step, machine))
                for payload, count, machine in parts
            ]
            if not inputs:
                way = self._plain
                inputs = [(memoryview(bytes(way.most_bytes(run.first, run.end))), 1.0, way.native, 0)]
            memory = Memory(*self._slot(run, RESIDUAL), run.state.residual_factor) if run.state else None
            return self._transcode(run, inputs, way, divisor, out, self.down, SERVER, memory)
        elif parts:
            operands = [(payload, float(count) if averages else 1.0) for payload, count, _ in parts]
            _native.reduce(self._dtype, self._op, operands, divisor, out)
        else:
            out[:] = bytes(len(out))
        return len(out)

    def decode(self, run: Run, payload: memoryview, out: memoryview) -> None:
        if self.down is self._plain:
            return _native.copy(payload, out)
        source = payload, 1.0, self.down.native, stream_key(self._seed, run.name, run.step, SERVER)
        self._transcode(run, [source], self.down, 1, out, self._plain, EVERYONE)

    def decode_push(self, run: Run, payload: memoryview, sender: int, out: memoryview) -> None:
        """What one sender encoded, on its own."""
        source = payload, 1.0, self.up.native, self.stream(run, sender)
        self._transcode(run, [source], self.up, 1, out, self._plain, EVERYONE)

    def _transcode(
        self,
        run: Run,
        sources: Sequence[Source],
        way_in: Direction,
        divisor: float,
        out: memoryview,
        way_out: Direction,
        sender: int,
        memory: Memory | None = None,
    ) -> int:
        """Encodes the sources' weighted sum over `divisor`, and returns the bytes written. Raises ValueError."""
        name, step, first, end, _, loss_scale, ranges = run
        start, stop = first * self.chunk_length, end * self.chunk_length
        count = (stop if stop < self.length else self.length) - start
        shared = start, count, stream_key(self._seed, name, step, EVERYONE), ranges, loss_scale
        stream = stream_key(self._seed, name, step, sender)
        if way_in.plugin:
            sources = [plugin_source(way_in.plugin, source, shared) for source in sources]
        if way_out.plugin:
            return plugin_transcode(way_out.plugin, sources, divisor, out, stream, shared, memory)
        return _native.transcode(sources, divisor, out, way_out.native, stream, *shared, memory)

    def widened(self, run: Run | None, values: memoryview) -> Floats:
        """A whole tensor in fp32, with the run's momentum and residual. Whoever sends it writes the next residual."""
        x, memory = np.empty(self.length, np.float32), run and self._worker_memory(run)
        memory = memory._replace(next_residual=None) if memory else None
        _native.transcode(
            [(values, 1.0, self._plain.native, 0)], 1, bytes_of(x), FLOAT32, 0, 0, self.length, memory=memory
        )
        return x

    def narrow(self, x: Floats, factor: float, out: memoryview) -> None:
        _native.transcode([(bytes_of(x), factor, FLOAT32, 0)], 1, out, self._plain.native, 0, 0, self.length)

    def stream(self, run: Run, sender: int) -> int:
        return stream_key(self._seed, run.name, run.step, sender)

    def elements(self, first: int, end: int) -> slice:
        return slice(min(first * self.chunk_length, self.length), min(end * self.chunk_length, self.length))

    def _slot(self, run: Run, slot: str) -> tuple[Floats | None, Floats | None]:
        """The kept and the candidate values. State of another length was another tensor's, under the same name."""
        assert run.state is not None
        span, arrays = self.elements(run.first, run.end), (snapshot.arrays.get(slot) for snapshot in run.state)
        kept, candidate = (None if array is None or len(array) != self.length else array[span] for array in arrays)
        return kept, candidate

    def worker_factors(self, state: RoundState) -> Memory:
        """Without the arrays."""
        codec, momentum = self.codec, self.codec.values["momentum"]
        return Memory(
            residual_factor=state.residual_factor * codec.values["beta"],
            momentum_factor=momentum * state.scale_factor,
            look_ahead=momentum * codec.values["nesterov"],
            gain=codec.gain,
            clears_sent=codec.clears_sent_momentum and self.lossy,
        )

    def _worker_memory(self, run: Run) -> Memory | None:
        if run.state is None:
            return None
        (residual, next_residual), (momentum, next_momentum) = self._slot(run, RESIDUAL), self._slot(run, MOMENTUM)
        return self.worker_factors(run.state)._replace(
            residual=residual, next_residual=next_residual, momentum=momentum, next_momentum=next_momentum
        )

    def _move_state(self, run: Run, parts: Sequence[Contribution], out: memoryview) -> None:
        residual, _ = self._slot(run, RESIDUAL)
        if residual is not None and parts:
            _native.copy(parts[0].payload, bytes_of(residual))
        _native.copy(memoryview(bytes(len(out))) if residual is None else bytes_of(residual), out)


layout_of = functools.lru_cache(maxsize=4096)(Layout)
