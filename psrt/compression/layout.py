"""Decides how a tensor divides into chunks and travels. csrc/core/layout.h does the byte work."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from psrt import _native
from psrt.compression import plugin
from psrt.compression.arrays import Floats, bytes_of, encoded, floats_of
from psrt.compression.codec import DENSE, SLOTS, STEADY, Use
from psrt.compression.gpu_support import missing_kernel
from psrt.compression.spec import parse_spec
from psrt.compression.summable import PowerSgd, Thc

CHUNK_ELEMENTS = 4096
COPY_CHUNK_BYTES = 16384
MAX_TENSOR_BYTES = 1 << 37

# These two move a tensor's residual from and to the servers that own its chunks, as fp32.
FETCH, STORE = "fetch", "store"
# One rank gives a tensor, and the others decode the very payload that it has encoded.
RELAY = "relay"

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
    state: _native.RoundState | None = None  # the sender's
    loss_scale: float = 1.0
    ranges: Floats | None = None  # thc's


class Contribution(NamedTuple):
    payload: memoryview
    ranks: int  # how many ranks the machine reduced into it
    machine: int


def _carrier(dtype: str, op: str) -> tuple[str, int, str]:
    """The native dtype that carries `dtype`, how many of it make an element, and the native operation."""
    if op in ("copy", RELAY) and dtype == "bytes":
        return "uint8", 1, "bor"
    if op == RELAY and dtype in FLOATS:
        return dtype, 1, "sum"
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
        carries_floats = dtype in FLOATS and native_op == "sum"
        self.counts_steps = self.codec.spec != "none"
        if self.counts_steps and not carries_floats:
            raise ValueError(f"only sums and means of real floating-point tensors can be compressed with {spec}")
        if self.codec.only_for_means and op == "sum":
            raise ValueError(f"{self.codec.name} averages each place over its senders, so it cannot take a sum")
        if op == RELAY and (objection := self.codec.objection_to_relays()):
            raise ValueError(objection)
        self._key, self.moves_state = (dtype, shape, op, spec), op in (FETCH, STORE)

        # Chunks and their owners are those of the steady phase throughout, so that no residual has to move.
        steady = self._formats(STEADY)
        blocks = [format.block for format in steady if format]
        self.chunk_length = COPY_CHUNK_BYTES if dtype == "bytes" else max([CHUNK_ELEMENTS, *blocks])
        self.placement_bytes = steady[0].payload_bytes(self.chunk_length) if steady[0] else 4 * CHUNK_ELEMENTS
        self.chunks = max(1, -(-self.length // self.chunk_length))

        up, down = self._formats(DENSE if self.moves_state else phase)
        factored = isinstance(self.codec, PowerSgd) and phase != DENSE and self.codec.matrix(shape)
        self.lossy = bool(up or down or factored)
        self.missing_kernel = missing_kernel(self.codec, up, down, self.chunk_length)
        self.has_kernels = self.codec.values["device"] != "cpu" and not self.missing_kernel
        settings = _native.LayoutSettings(
            _native.Dtype[carrier],
            _native.Op[native_op],
            averages=op == "mean" or bool(down and down.kind == _native.Kind.grid),
            server_feedback=self.codec.server_feedback,
            copies=op == "copy",
            move=_native.StateMove[op if self.moves_state else "none"],
            length=self.length,
            chunk_length=self.chunk_length,
            seed=self.codec.values["seed"],
            up=up,
            down=down,
            relays=op == RELAY,
        )
        self.native = _native.Layout(settings, self._worker_codec(carries_floats, bool(factored)))
        self.up, self.down = self.native.up, self.native.down
        self.total_bytes = 4 * factored[2] * (factored[0] + factored[1]) if factored else self.up.total_bytes

    def _worker_codec(self, carries_floats: bool, factored: bool) -> _native.WorkerCodec:
        codec, values = self.codec, self.codec.values
        lengths = codec.state_lengths(self._key[1], self.phase)
        return _native.WorkerCodec(
            self.placement_bytes,
            carries_floats,
            self.counts_steps,
            keeps_state=bool(lengths) or codec.gain != 1 or (self.lossy and codec.stateful),
            clips=bool(values["clip"]) and not self.moves_state,
            per_rank=codec.per_rank and not self.moves_state,
            low_rank=factored,
            has_kernels=self.has_kernels,
            clears_sent=codec.clears_sent_momentum and self.lossy,
            beta=values["beta"],
            momentum=values["momentum"],
            look_ahead=values["momentum"] * values["nesterov"],
            gain=codec.gain,
            state_lengths=[lengths.get(slot) for slot in SLOTS],
        )

    def _formats(self, phase: int) -> tuple[_native.Format | None, _native.Format | None]:
        if phase == DENSE:
            return None, None
        codec, (dtype, shape, op, _) = self.codec, self._key
        up = codec.format(Use(dtype, shape, phase, codec.worker_feedback, downlink=False))
        way_back = Use(dtype, shape, phase, codec.server_feedback, downlink=True)
        if isinstance(codec, Thc):  # a sum travels as a mean, which stays in range, and its payload counts the ranks
            return up, codec.format(way_back, decodes_sum=op == "sum")
        return up, up if op == RELAY else codec.downlink.format(way_back)

    @property
    def only_casts(self) -> bool:
        """Whether a GPU needs no kernel for it."""
        casts = _native.Kind.float16, _native.Kind.bfloat16, _native.Kind.float32
        return self.up.format.kind in casts and self.down.format.kind in casts and not self.codec.stateful

    def in_phase(self, phase: int) -> "Layout":
        return self if phase == self.phase or not self.counts_steps else layout_of(*self._key, phase)

    def at(self, step: int) -> "Layout":
        return self.in_phase(self.codec.phase(step)) if self.counts_steps else self

    def elements(self, first: int, end: int) -> slice:
        return slice(min(first * self.chunk_length, self.length), min(end * self.chunk_length, self.length))

    def stream(self, run: Run, sender: int) -> int:
        return _native.stream_key(self.codec.values["seed"], encoded(run.name), run.step, sender)

    def _native_run(self, run: Run) -> _native.Run:
        ranges = None if run.ranges is None else bytes_of(run.ranges)
        return _native.Run(
            self.native, encoded(run.name), run.step, run.first, run.end, run.state, run.loss_scale, ranges
        )

    def encode(self, run: Run, sources: Sequence[memoryview], machine: int, out: memoryview) -> int:
        """Combines the dense values of a machine's ranks into that machine's payload, and returns its length."""
        return self.native.encode(self._native_run(run), sources, machine, out, self)

    def fold(self, run: Run, parts: Sequence[Contribution], ranks: int, out: memoryview) -> int:
        """Combines the machines' payloads, in the order given, into the result's payload, and returns its length."""
        return self.native.fold(self._native_run(run), parts, ranks, out, self)

    def decode(self, run: Run, payload: memoryview, out: memoryview) -> None:
        self.native.decode(self._native_run(run), payload, out, self)

    def decode_push(self, run: Run, payload: memoryview, sender: int, out: memoryview) -> None:
        """What one sender encoded, on its own."""
        self.native.decode_push(self._native_run(run), payload, sender, out, self)

    def widened(self, state: _native.RoundState | None, values: memoryview) -> Floats:
        """A whole tensor in fp32, with the state's momentum and residual. Whoever sends it writes the next residual."""
        return floats_of(self.native.widened(state, values))

    def narrow(self, x: Floats, out: memoryview) -> None:
        self.native.narrow(bytes_of(x), out)

    # Native code calls these two for a direction whose codec is written in Python.

    def encode_blocks(
        self, downlink: bool, first: int, stream: int, loss_scale: float, floats: memoryview, out: memoryview
    ) -> int:
        return plugin.encode_blocks(self._plugin(downlink), floats_of(floats), first, stream, loss_scale, out)

    def decode_blocks(
        self, downlink: bool, first: int, stream: int, loss_scale: float, payload: memoryview, floats: memoryview
    ) -> None:
        plugin.decode_blocks(self._plugin(downlink), payload, first, stream, loss_scale, floats_of(floats))

    def _plugin(self, downlink: bool) -> plugin.NumpyCodec:
        codec = self.codec.downlink if downlink and self._key[2] != RELAY else self.codec
        if not isinstance(codec, plugin.NumpyCodec):
            raise ValueError(f"{codec.name} is no plug-in")
        return codec


layout_of = functools.lru_cache(maxsize=4096)(Layout)
