"""How a tensor divides into chunks, and the byte work on a run of them."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from psrt import _native
from psrt.compression.feedback import Residual
from psrt.compression.spec import parse_spec
from psrt.compression.streams import SERVER, stream_key

CHUNK_ELEMENTS = 4096
COPY_CHUNK_BYTES = 16384
MAX_TENSOR_BYTES = 1 << 37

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


class Contribution(NamedTuple):
    payload: memoryview
    ranks: int  # how many ranks the machine reduced into it
    machine: int


def _carrier(dtype: str, op: str) -> tuple[str, int, str]:
    """The native dtype that carries `dtype`, how many of it make an element, and the native operation."""
    if op == "copy" and dtype == "bytes":
        return "uint8", 1, "bor"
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
    def __init__(self, dtype: str, shape: tuple[int, ...], op: str, spec: str) -> None:
        carrier, parts, native_op = _carrier(dtype, op)
        self.item_bytes = _ITEM_BYTES[carrier]
        if min(shape, default=0) < 0 or math.prod(shape) * parts * self.item_bytes > MAX_TENSOR_BYTES:
            raise ValueError(f"a tensor of shape {shape} exceeds the limit of {MAX_TENSOR_BYTES >> 30} GiB")
        self.length = math.prod(shape) * parts
        self.dense_bytes = self.length * self.item_bytes
        self.codec = parse_spec(spec)
        self._format = self.codec.format(self.length // shape[0] if len(shape) > 1 and self.length else 0)
        self.lossy = self._format is not None
        if self.lossy and (dtype not in FLOATS or native_op != "sum"):
            raise ValueError(f"only sums and means of real floating-point tensors can be compressed with {spec}")
        self._dense_format = _native.Format(_native.Kind[carrier]) if carrier in FLOATS else None
        self._dtype, self._op = _native.Dtype[carrier], _native.Op[native_op]
        self._averages = op == "mean"

        block = self._format.block if self._format else 1
        self.chunk_length = COPY_CHUNK_BYTES if op == "copy" else max(CHUNK_ELEMENTS, block)
        # An empty tensor has a chunk too, so that ranks that disagree about it still meet.
        self.chunks = max(1, -(-self.length // self.chunk_length))
        self.chunk_bytes = self._encoded_bytes(self.chunk_length)
        self.total_bytes = self._encoded_bytes(self.length)

    def _encoded_bytes(self, elements: int) -> int:
        return self._format.payload_bytes(elements) if self._format else elements * self.item_bytes

    def payload_bytes(self, first: int, end: int) -> int:
        return (self.total_bytes if end == self.chunks else end * self.chunk_bytes) - first * self.chunk_bytes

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

    def encode(
        self, run: Run, sources: Sequence[memoryview], machine: int, residual: Residual | None, out: memoryview
    ) -> None:
        """Combines the dense values of a machine's ranks into that machine's payload."""
        if self._format is None:
            return self.reduce(sources, out)
        assert self._dense_format is not None
        inputs = [(source, 1.0, self._dense_format, 0) for source in sources]
        self._compress(run, inputs, len(sources), machine, residual, out)

    def fold(
        self, run: Run, parts: Sequence[Contribution], ranks: int, residual: Residual | None, out: memoryview
    ) -> None:
        """Combines the machines' payloads, in the order given, into the result's payload."""
        weighted = self._averages
        if not parts:
            out[:] = bytes(len(out))
        elif self._format is None:
            sources = [(part.payload, part.ranks if weighted else 1) for part in parts]
            _native.reduce(self._dtype, self._op, sources, ranks if weighted else 1, out)
        else:
            inputs = [
                (part.payload, float(part.ranks if weighted else 1), self._format, self._key(run, part.machine))
                for part in parts
            ]
            self._compress(run, inputs, ranks, SERVER, residual, out)

    def decode(self, run: Run, payload: memoryview, out: memoryview) -> None:
        if self._format is None:
            return _native.copy(payload, out)
        assert self._dense_format is not None
        inputs = [(payload, 1.0, self._format, self._key(run, SERVER))]
        _native.transcode(inputs, 1.0, out, self._dense_format, 0, *self._elements(run))

    def _compress(
        self,
        run: Run,
        inputs: list[tuple[memoryview, float, _native.Format, int]],
        ranks: int,
        sender: int,
        residual: Residual | None,
        out: memoryview,
    ) -> None:
        assert self._format is not None
        start, count = self._elements(run)
        state = [values[4 * start : 4 * (start + count)] for values in residual or ()]
        divisor = ranks if self._averages else 1
        _native.transcode(inputs, divisor, out, self._format, self._key(run, sender), start, count, *state)

    def _elements(self, run: Run) -> tuple[int, int]:
        start = run.first * self.chunk_length
        return start, min(run.end * self.chunk_length, self.length) - start

    def _key(self, run: Run, sender: int) -> int:
        return stream_key(self.codec.seed, run.name, run.step, sender)


layout_of = functools.lru_cache(maxsize=4096)(Layout)
