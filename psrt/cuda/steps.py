"""Runs the programs that csrc/device builds. Each takes a few calls, however many tensors it has."""

from collections.abc import Callable
from typing import NamedTuple

from psrt import _native
from psrt._native import Program, Task
from psrt.compression.state import Snapshot
from psrt.cuda.device import Buffer, Stream
from psrt.cuda.ring import PinnedRing

Fetch = Callable[[Buffer], memoryview]  # any thread may call it
Launches = list[tuple[str, int, list[int]]]  # each with its kernel, its grid and its arguments

_NOTHING = Buffer(None, 0, 0)


class Loaded(NamedTuple):
    """A program's memory, which must outlive its kernels."""

    output: Buffer
    state: Buffer
    launches: Launches


class StateMemory(NamedTuple):
    """The residuals and momenta that one task allocated. It lasts as long as any of them."""

    buffer: Buffer
    download: Fetch

    def fetch(self, address: int, nbytes: int) -> memoryview:
        return self.download(self.buffer.part(address - self.buffer.address, nbytes))


def load(ring: PinnedRing, program: Program) -> Loaded:
    """Allocates, and queues the upload."""
    input_bytes, output_bytes, scratch_bytes, state_bytes = program.sizes
    memory = ring.stream.allocate(input_bytes + output_bytes + scratch_bytes)
    state = ring.stream.allocate(state_bytes) if state_bytes else _NOTHING
    launches = program.place(memory.address, state.address)
    ring.upload(program.write_input, memory.part(0, input_bytes))
    return Loaded(memory.part(input_bytes, output_bytes), state, launches)


def launch(stream: Stream, launches: Launches) -> None:
    for kernel, thread_blocks, addresses in launches:
        stream.launch(kernel, thread_blocks, addresses)


def output_of(ring: PinnedRing, program: Program) -> memoryview:
    """Returns once its kernels have ended."""
    loaded = load(ring, program)
    launch(ring.stream, loaded.launches)
    return ring.download(loaded.output)


def encode(ring: PinnedRing, task: Task, fetch: Fetch) -> None:
    for snapshot in _native.Encoding.misplaced_state(task):
        Snapshot(snapshot).fetch()
    program = _native.Encoding(task)
    output, state, launches = load(ring, program)
    launch(ring.stream, launches)
    if joining := program.finish(ring.download(output), StateMemory(state, fetch) if state.nbytes else None):
        program.take_joined(joining, output_of(ring, joining))
