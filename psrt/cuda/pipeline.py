"""The GPU pipeline: the core's tasks, on four streams that overlap with each other and with backward.

"encode" waits for the gradients, and runs the collectives and encoders. "out" brings payloads to the host, and "in"
takes results to the device and decodes them. "read" serves whatever else must wait for gradients, so that those two
never do. A task is done only once the host has seen it end, so whatever a stream does with a result later needs no
further wait, and memory is held until no stream can touch it.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from psrt import _native
from psrt._native import Kind, Task, TaskKind
from psrt.cuda import steps
from psrt.cuda.device import Buffer, Collectives, Device, Event
from psrt.cuda.ring import PinnedRing
from psrt.cuda.stream_thread import StreamThread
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


class DeviceTensor(NamedTuple):
    """psrt.worker.resident.Resident has the contract."""

    pipeline: "Pipeline"
    dtype: Kind
    source: Buffer
    target: Buffer
    ready: Event  # follows the source's last write, and any earlier use of the target's memory

    def fields(self) -> tuple["DeviceTensor", int, int, int, Kind]:
        return self, self.pipeline.device.identity, self.source.address, self.target.address, self.dtype

    def run(self, task: Task, owner: TaskOwner) -> None:
        self.pipeline.run(task, owner)


class Pipeline:
    def __init__(self, device: Device, connect: Callable[[], Collectives]) -> None:
        self.device, self._connect = device, connect
        self._said: set[str] = set()
        self._failure: PsrtError | None = None
        self._closed = threading.Event()
        self._collectives: Collectives | None = None
        encoding = StreamThread("encode", PinnedRing(device, _TABLE_SLOTS, _TABLE_BYTES), self._fail)
        self._out = StreamThread("out", PinnedRing(device, PINNED_SLOTS, SLOT_BYTES), self._fail)
        incoming = StreamThread("in", PinnedRing(device, PINNED_SLOTS, SLOT_BYTES), self._fail)
        reading = StreamThread("read", PinnedRing(device, 2, SLOT_BYTES), self._fail)
        self._threads = encoding, self._out, incoming, reading
        self._state_ring, self._fetching = PinnedRing(device, 2, 1 << 20), threading.Lock()
        self._routes = {
            TaskKind.encode: (encoding, self._encode),
            TaskKind.gather: (encoding, self._gather),
            TaskKind.decode: (incoming, self._decode),
            TaskKind.from_host: (incoming, self._from_host),
            TaskKind.ranges: (reading, self._find_ranges),
            TaskKind.to_host: (reading, self._to_host),
        }

    def run(self, task: Task, owner: TaskOwner) -> None:
        if self._failure:
            raise type(self._failure)(str(self._failure))
        if self._closed.is_set():
            raise PsrtError("psrt has been shut down")
        owner.on_failure = self._abort
        thread, work = self._routes[task.kind]
        thread.put(work, owner, task)

    def _connected(self) -> Collectives:
        self._collectives = self._collectives or self._connect()
        return self._collectives

    def _encode(self, ring: PinnedRing, owner: TaskOwner, task: Task) -> None:
        encoded = steps.encode(ring, self._connected() if task.members > 1 else None, task)
        self._out.put(self._download, owner, task, encoded, ring.stream.record())

    def _download(self, ring: PinnedRing, owner: TaskOwner, task: Task, encoded: steps.Encoded, done: Event) -> None:
        ring.stream.wait(done)
        steps.download(ring, encoded, self._fetch)
        self._report(owner, task)

    def _decode(self, ring: PinnedRing, owner: TaskOwner, task: Task) -> None:
        steps.complete(ring, _native.Decoding(task))
        self._report(owner, task)

    def _gather(self, ring: PinnedRing, owner: TaskOwner, task: Task) -> None:
        steps.all_gather(ring, self._connected(), task)
        self._out.put(self._await_gather, owner, task, ring.stream.record())

    def _await_gather(self, _: PinnedRing, owner: TaskOwner, task: Task, done: Event) -> None:
        done.synchronize()
        self._report(owner, task)

    def _find_ranges(self, ring: PinnedRing, owner: TaskOwner, task: Task) -> None:
        steps.await_sources(ring.stream, task)
        steps.complete(ring, _native.RangeFinding(task))
        self._report(owner, task)

    def _to_host(self, ring: PinnedRing, owner: TaskOwner, task: Task) -> None:
        program = _native.ToHost(task)
        if program.shares_device:
            self._say(SHARED_GPU)
        for operation in program.without_kernels:
            layout = layout_in_phase(wire.unpack_tensor(operation.identity), operation)
            if (missing := layout.missing_kernel) and layout.codec.values["device"] != "cpu":
                self._say(f"{missing} has no GPU kernel, so its tensors are copied whole to the host and encoded there")
        steps.await_sources(ring.stream, task)
        steps.complete(ring, program)
        self._report(owner, task)

    def _from_host(self, ring: PinnedRing, owner: TaskOwner, task: Task) -> None:
        steps.complete(ring, _native.FromHost(task))
        self._report(owner, task)

    def _say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            logger.warning("%s", text)

    def _fetch(self, buffer: Buffer) -> memoryview:
        """On a thread of its own, since using a stream changes a thread's current GPU."""
        with self._fetching, ThreadPoolExecutor(1, "psrt-gpu-state") as thread:
            return thread.submit(self._state_ring.download, buffer).result()

    def _report(self, owner: TaskOwner, task: Task) -> None:
        if not self._closed.is_set():
            owner.task_done(task)

    def _fail(self, owner: TaskOwner, error: Exception) -> None:
        if self._closed.wait(_VERDICT_SECONDS if self._collectives else 0):
            return
        self._failure = error if isinstance(error, PsrtError) else PsrtError(f"work on the GPU failed: {error!r}")
        owner.fail_job(self._failure)

    def _abort(self) -> None:
        self.close(failed=True)

    def close(self, failed: bool) -> None:
        if self._closed.is_set():
            return
        self._closed.set()
        for thread in self._threads:
            thread.close(0 if failed else _CLOSING_SECONDS)
        if self._collectives:
            # It may wait for a peer that has died.
            closer = threading.Thread(target=self._collectives.close, args=[failed], daemon=True)
            closer.start()
            closer.join(_CLOSING_SECONDS)
