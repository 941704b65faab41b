"""The GPU pipeline: the core's tasks, on four streams that overlap with each other and with backward.

"encode" waits for the gradients, and runs the collectives and encoders. "out" brings payloads to the host, and "in"
takes results to the device and decodes them. "read" serves whatever else must wait for gradients, so that those two
never do. A task is done only once the host has seen it end, so whatever a stream does with a result later needs no
further wait, and memory is held until no stream can touch it.

Each stream has a thread, so neither the engine nor the training loop ever waits for the GPU.
"""

import functools
import queue
import threading
from collections.abc import Callable
from concurrent import futures
from typing import NamedTuple, TypeVar

from psrt import _native
from psrt._native import Kind, Task, TaskKind, TaskQueues
from psrt.cuda import steps
from psrt.cuda.chores import Chores
from psrt.cuda.device import Buffer, Collectives, Device, Event
from psrt.cuda.ring import PinnedRing
from psrt.errors import PsrtError
from psrt.log import logger
from psrt.protocol import wire
from psrt.worker.resident import TaskOwner
from psrt.worker.stages import layout_in_phase

PINNED_SLOTS, SLOT_BYTES = 4, 4 << 20  # for each direction
_TABLE_SLOTS, _TABLE_BYTES = 32, 128 << 10  # for the encoders' arguments
_CLOSING_SECONDS = 2.0
_VERDICT_SECONDS = 3.0  # a collective fails when a peer dies: time for the scheduler to say who
SHARED_GPU = "ranks of this machine share a GPU, which NCCL refuses, so their tensors meet on the host"
# The tasks that the core hands to the streams "encode", "in" and "read".
_KINDS = (TaskKind.encode, TaskKind.gather), (TaskKind.decode, TaskKind.from_host), (TaskKind.ranges, TaskKind.to_host)

T = TypeVar("T")
_Queued = tuple[Task, Event, steps.Encoded | None]  # on the stream "encode", for "out" to finish


class DeviceTensor(NamedTuple):
    """psrt.worker.resident.Resident has the contract."""

    pipeline: "Pipeline"
    dtype: Kind
    source: Buffer
    target: Buffer
    ready: Event  # follows the source's last write, and any earlier use of the target's memory

    def fields(self) -> tuple["DeviceTensor", int, int, int, Kind, TaskQueues]:
        pipeline = self.pipeline
        return self, pipeline.device.identity, self.source.address, self.target.address, self.dtype, pipeline.queues


class Pipeline:
    def __init__(self, device: Device, owner: Callable[[], TaskOwner], connect: Callable[[], Collectives]) -> None:
        self.device, self.queues, self._owner, self._connect = device, TaskQueues(_KINDS), owner, connect
        self._said: set[str] = set()
        self._failure: PsrtError | None = None
        self._closed = threading.Event()
        self._collectives: Collectives | None = None
        self._queued: queue.SimpleQueue[_Queued | None] = queue.SimpleQueue()
        self._state_ring = PinnedRing(device, 2, 1 << 20)
        self._fetcher, self._closer = Chores("psrt-gpu-state"), Chores("psrt-gpu-close")
        encoding, incoming, reading = (functools.partial(self.queues.take, number) for number in range(len(_KINDS)))
        self._threads = [
            self._start("encode", PinnedRing(device, _TABLE_SLOTS, _TABLE_BYTES), encoding, self._queue),
            self._start("out", PinnedRing(device, PINNED_SLOTS, SLOT_BYTES), self._queued.get, self._finish),
            self._start("in", PinnedRing(device, PINNED_SLOTS, SLOT_BYTES), incoming, self._write),
            self._start("read", PinnedRing(device, 2, SLOT_BYTES), reading, self._read),
        ]

    def _start(
        self, name: str, ring: PinnedRing, take: Callable[[], T | None], work: Callable[[PinnedRing, T], Task | None]
    ) -> threading.Thread:
        """`work` returns the task, if it is done."""

        def serve() -> None:
            while item := take():
                try:
                    # What is on a stream already must be seen to end, even after a failure: it holds memory.
                    if isinstance(item, Task) and (self._failure or self._closed.is_set()):
                        self._refuse()
                    elif (done := work(ring, item)) and not self._closed.is_set():
                        self._owner().task_done(done)
                except Exception as error:
                    self._fail(error)
                item = done = None  # they hold device memory

        # A daemon, since a collective with a dead peer never ends.
        thread = threading.Thread(target=serve, name=f"psrt-gpu-{name}", daemon=True)
        thread.start()
        return thread

    def _connected(self) -> Collectives:
        self._owner().on_failure = self._abort
        self._collectives = self._collectives or self._connect()
        return self._collectives

    def _queue(self, ring: PinnedRing, task: Task) -> None:
        encoded = None
        if task.kind is TaskKind.gather:
            steps.all_gather(ring, self._connected(), task)
        else:
            encoded = steps.encode(ring, self._connected() if task.members > 1 else None, task)
        self._queued.put((task, ring.stream.record(), encoded))

    def _finish(self, ring: PinnedRing, queued: _Queued) -> Task:
        task, done, encoded = queued
        if encoded:
            ring.stream.wait(done)
            steps.download(ring, encoded, self._fetch)
        else:
            done.synchronize()
        return task

    def _write(self, ring: PinnedRing, task: Task) -> Task:
        steps.complete(ring, _native.Decoding(task) if task.kind is TaskKind.decode else _native.FromHost(task))
        return task

    def _read(self, ring: PinnedRing, task: Task) -> Task:
        steps.await_sources(ring.stream, task)
        steps.complete(ring, _native.RangeFinding(task) if task.kind is TaskKind.ranges else self._to_host(task))
        return task

    def _to_host(self, task: Task) -> _native.ToHost:
        program = _native.ToHost(task)
        if program.shares_device:
            self._say(SHARED_GPU)
        for operation in program.without_kernels:
            layout = layout_in_phase(wire.unpack_tensor(operation.identity), operation)
            if (missing := layout.missing_kernel) and layout.codec.values["device"] != "cpu":
                self._say(f"{missing} has no GPU kernel, so its tensors are copied whole to the host and encoded there")
        return program

    def _say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            logger.warning("%s", text)

    def _fetch(self, buffer: Buffer) -> memoryview:
        """On a thread of its own, since using a stream changes a thread's current GPU."""
        return self._fetcher.start(self._state_ring.download, buffer).result()

    def _fail(self, error: Exception) -> None:
        if self._closed.wait(_VERDICT_SECONDS if self._collectives else 0):
            return
        self._failure = error if isinstance(error, PsrtError) else PsrtError(f"work on the GPU failed: {error!r}")
        self._refuse()

    def _refuse(self) -> None:
        if self._failure and not self._closed.is_set():
            self._owner().fail_job(type(self._failure)(str(self._failure)))

    def _abort(self) -> None:
        self.close(failed=True)

    def close(self, failed: bool) -> None:
        if self._closed.is_set():
            return
        self._closed.set()
        self.queues.close()
        self._queued.put(None)
        for thread in () if failed else self._threads:
            thread.join(_CLOSING_SECONDS)
        if self._collectives:  # closing them may wait for a peer that has died
            futures.wait([self._closer.start(self._collectives.close, failed)], _CLOSING_SECONDS)
