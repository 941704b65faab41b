"""One request to the engine, and its outcome."""

import threading
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field

from psrt.compression.layout import Run, layout_of
from psrt.compression.plugin import Floats
from psrt.compression.state import RoundState, Units
from psrt.errors import PsrtError
from psrt.protocol import wire
from psrt.protocol.messages import TensorSpec
from psrt.worker.resident import Resident, Then

BARRIER = TensorSpec("barrier()", "bytes", (0,), "copy")
JOIN = TensorSpec("join()", "bytes", (0,), "copy")


@dataclass(eq=False)
class Operation:
    """`source` and `target` are the whole tensor's bytes, and may be the same memory.

    A rank without a source contributes nothing, and one without a target gets no values back.
    `gives` and `wants` narrow those to a range of bytes. Outside `gives`, the source must be zero.
    A tensor on a device has a `resident` in place of both.
    """

    tensor: TensorSpec
    source: memoryview | None
    target: memoryview | None
    _: KW_ONLY
    resident: Resident | None = None
    priority: int = 0  # higher travels first
    step: int | None = None  # kept steps; by default, the earlier rounds of this name that were finite
    units: Units = Units()  # noqa: RUF009
    gives: tuple[int, int] | None = None
    wants: tuple[int, int] | None = None
    checks_finite: bool = False
    timeout: float | None = None
    on_done: Callable[["Operation"], None] | None = None  # runs on the engine's thread, so it must not block

    state: RoundState | None = None
    ranges: Floats | None = None

    dense_ratio: float = field(default=1.0, init=False)  # how many bytes of gradient each of its dense bytes stands for
    # Work on a device before and after its round. Each takes a callback; the second tells it whether all was finite.
    prologue: Callable[[Then], None] | None = field(default=None, init=False)
    epilogue: Callable[[Callable[[bool], None]], None] | None = field(default=None, init=False)
    round: int = field(default=0, init=False)
    submitted_at: float = field(default=0.0, init=False)
    finite: bool = field(default=True, init=False)
    error: PsrtError | None = field(default=None, init=False)
    done: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        tensor = self.tensor
        self.layout = layout_of(tensor.dtype, tensor.shape, tensor.op, tensor.codec)
        self.packed = wire.pack_tensor(tensor)
        self.checks_finite |= self.layout.counts_steps
        self.given_chunks = self._chunks(self.source, self.gives)
        self.wanted_chunks = self._chunks(self.target, self.wants)
        self._pending = threading.Lock()
        self._pending.acquire()

    def _chunks(self, values: memoryview | None, byte_range: tuple[int, int] | None) -> tuple[int, int]:
        if self.resident:
            return self.layout.chunks_covering(0, self.layout.dense_bytes)
        if values is None:
            return 0, 0
        if len(values) != self.layout.dense_bytes:
            raise ValueError(f"{self.tensor.name!r} has {len(values)} bytes, not {self.layout.dense_bytes}")
        return self.layout.chunks_covering(*byte_range) if byte_range else (0, self.layout.chunks if values else 0)

    def run(self, first: int, end: int) -> Run:
        return Run(self.tensor.name, self.step or 0, first, end, self.state, self.units.loss_scale, self.ranges)

    def stage(
        self,
        tensor: TensorSpec,
        source: memoryview | None,
        target: memoryview | None,
        state: RoundState | None = None,
        ranges: Floats | None = None,
        resident: Resident | None = None,
    ) -> "Operation":
        """One of the rounds that carry out this operation."""
        stage = Operation(
            tensor,
            source,
            target,
            priority=self.priority,
            step=self.step,
            units=self.units,
            state=state,
            ranges=ranges,
            resident=resident,
        )
        stage.layout = stage.layout.in_phase(self.layout.phase)
        return stage

    def finish(self, error: PsrtError | None = None) -> None:
        if self.done:
            return
        on_done, self.on_done = self.on_done, None
        self.error, self.done = error, True
        self.source = self.target = self.state = self.resident = self.epilogue = None
        self._pending.release()
        if on_done:
            on_done(self)

    def wait(self, seconds: float | None = None) -> bool:
        """False if `seconds` passed first. Raises the operation's error."""
        # `done` is asked again in between, in case a signal left the lock with another waiter.
        while not self.done:
            if self._pending.acquire(timeout=1.0 if seconds is None else seconds):
                self._pending.release()
            elif seconds is not None:
                return False
        if self.error:
            raise type(self.error)(str(self.error))  # a fresh one, since many operations share an error
        return True
