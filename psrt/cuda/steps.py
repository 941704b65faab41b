"""Runs the programs that csrc/device builds. Each takes a few calls, however many tensors it has."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from psrt import _native
from psrt._native import Program, Task, TaskProgram
from psrt.compression.state import Snapshot
from psrt.cuda.device import Buffer, Collectives, Stream
from psrt.cuda.ring import PinnedRing

Fetch = Callable[[Buffer], memoryview]  # any thread may call it
Launches = list[tuple[str, int, list[int]]]  # each with its kernel, its grid and its arguments

_NOTHING = Buffer(None, 0, 0)


@dataclass(slots=True)
class Loaded:
    """A program's memory, which must outlive its kernels, and its launches before and after its collective."""

    output: Buffer
    rows: Buffer
    row: Buffer
    state: Buffer
    before: Launches
    after: Launches


class StateMemory(NamedTuple):
    """The residuals and momenta that one task allocated. It lasts as long as any of them."""

    buffer: Buffer
    download: Fetch

    def fetch(self, address: int, nbytes: int) -> memoryview:
        return self.download(self.buffer.part(address - self.buffer.address, nbytes))


def load(ring: PinnedRing, program: Program) -> Loaded:
    """Allocates, and queues the upload."""
    allocate = ring.stream.allocate
    input_bytes, output_bytes, scratch_bytes, rows_bytes, row_bytes, state_bytes = program.sizes
    memory = allocate(input_bytes + output_bytes + scratch_bytes)
    rows, row = (allocate(rows_bytes), allocate(row_bytes)) if rows_bytes else (_NOTHING, _NOTHING)
    state = allocate(state_bytes) if state_bytes else _NOTHING
    before, after = program.place(memory.address, rows.address, row.address, state.address)
    ring.upload(program.write_input, memory.address, input_bytes)
    return Loaded(memory.part(input_bytes, output_bytes), rows, row, state, before, after)


def launch(stream: Stream, launches: Launches) -> None:
    for kernel, thread_blocks, addresses in launches:
        stream.launch(kernel, thread_blocks, addresses)


def output_of(ring: PinnedRing, program: Program) -> memoryview:
    """For a program without a collective. Returns once its kernels have ended."""
    loaded = load(ring, program)
    launch(ring.stream, loaded.before)
    return ring.download(loaded.output)


def complete(ring: PinnedRing, program: TaskProgram) -> None:
    program.finish(output_of(ring, program))


def await_sources(stream: Stream, task: Task) -> None:
    for resident in task.residents:
        stream.wait(resident.ready)


Encoded = tuple[_native.Encoding, Buffer, Buffer]  # with its output and its new state


def encode(ring: PinnedRing, collectives: Collectives | None, task: Task) -> Encoded:
    """Only queues. The rows are dropped at once, since no other stream touches them."""
    for snapshot in _native.Encoding.misplaced_state(task):
        Snapshot(snapshot).fetch()
    stream, program = ring.stream, _native.Encoding(task, collectives is not None)
    await_sources(stream, task)
    loaded = load(ring, program)
    if collectives:
        launch(stream, loaded.before)
        collectives.reduce_scatter(stream, loaded.rows, loaded.row)
    launch(stream, loaded.after)
    return program, loaded.output, loaded.state


def download(ring: PinnedRing, encoded: Encoded, fetch: Fetch) -> None:
    """The ring's stream must follow the encoders."""
    program, output, state = encoded
    if joining := program.finish(ring.download(output), StateMemory(state, fetch) if state.nbytes else None):
        program.take_joined(joining, output_of(ring, joining))


def all_gather(ring: PinnedRing, collectives: Collectives, task: Task) -> None:
    """Only queues."""
    loaded = load(ring, _native.Gathering(task))
    launch(ring.stream, loaded.before)
    collectives.all_gather(ring.stream, loaded.row, loaded.rows)
    launch(ring.stream, loaded.after)
