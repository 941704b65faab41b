"""The GPU pipeline: the core's tasks, on three streams that overlap with each other and with backward.

"out" waits for gradients, encodes them and brings payloads to the host. "in" takes results to the device and decodes
them. "read" serves whatever else must wait for gradients, so that it holds up neither. A task is done only once the
host has seen it end, so whatever a stream does with a result later needs no further wait, and memory is held until no
stream can touch it.

Each stream has a thread, so neither the engine nor the training loop waits for the GPU. None of them runs a collective.
"""

import threading
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from psrt import _native
from psrt._native import Kind, Program, Task, TaskKind, TaskQueues
from psrt.cuda import copies, steps
from psrt.cuda.chores import Chores
from psrt.cuda.device import Buffer, Device, Event
from psrt.cuda.ring import PinnedRing
from psrt.errors import PsrtError
from psrt.worker.core import Core

PINNED_SLOTS, SLOT_BYTES = 4, 4 << 20  # for each stream
KINDS = {dtype: kind for kind, dtype in copies.DTYPES.items()}
_CLOSING_SECONDS = 2.0
_VERDICT_SECONDS = 3.0  # a collective fails when a peer dies: time for the scheduler to say who
_TASKS = {
    "out": (TaskKind.encode,),
    "in": (TaskKind.decode, TaskKind.from_host),
    "read": (TaskKind.ranges, TaskKind.to_host),
}

T = TypeVar("T")


class Share(NamedTuple):
    """This rank's part of its machine's mean."""

    values: torch.Tensor
    offsets: NDArray[np.int64]  # where each tensor's part starts


class DeviceTensor(NamedTuple):
    """psrt.worker.resident.Resident has the contract. The tensors are flat."""

    queues: TaskQueues
    source: torch.Tensor
    target: torch.Tensor
    ready: Event  # follows the last write to the source and the share, and any earlier use of the target's memory
    has_kernels: bool
    share: Share | None = None

    def fields(self) -> tuple["DeviceTensor", int, int, Kind, bool, TaskQueues]:
        source = self.source
        return self, source.data_ptr(), self.target.data_ptr(), KINDS[source.dtype], self.has_kernels, self.queues

    def share_fields(self) -> tuple[int, NDArray[np.int64]] | None:
        return (self.share.values.data_ptr(), self.share.offsets) if self.share else None


class Pipeline:
    def __init__(self, device: Device, owner: Callable[[], Core]) -> None:
        self.device, self.queues, self._owner = device, TaskQueues(list(_TASKS.values())), owner
        self._failure: PsrtError | None = None
        self._closed = threading.Event()
        self._chores, self._ring_for_chores = Chores("psrt-gpu-chores"), PinnedRing(device, 2, SLOT_BYTES)
        self._chores.start(device.adopt_thread)
        self._threads = [
            # A daemon, since a stream may wait forever for a collective with a dead peer.
            threading.Thread(
                target=self._serve,
                args=(number, PinnedRing(device, PINNED_SLOTS, SLOT_BYTES)),
                name=f"psrt-gpu-{name}",
                daemon=True,
            )
            for number, name in enumerate(_TASKS)
        ]
        for thread in self._threads:
            thread.start()

    def call(self, function: Callable[[PinnedRing], T]) -> T:
        """On a thread and a stream of psrt's, beside the tasks."""
        return self._chores.start(function, self._ring_for_chores).result()

    def run_in_turn(self, program: Program) -> None:
        """As if on the calling thread's stream, and without waiting for the device."""
        ready = self.device.mark()

        def launch(ring: PinnedRing) -> Event:
            loaded = steps.load(ring, program)
            ring.stream.wait(ready)
            steps.launch(ring.stream, loaded.launches)
            return ring.stream.record()

        self.device.follow(self.call(launch))

    def _serve(self, number: int, ring: PinnedRing) -> None:
        self.device.adopt_thread()
        while task := self.queues.take(number):
            try:
                if self._failure or self._closed.is_set():
                    self._refuse()
                else:
                    self._work(ring, task)
                    if not self._closed.is_set():
                        self._owner().task_done(task)
            except Exception as error:
                self._fail(error, task.resident.share is not None)
            task = None  # it holds device memory

    def _work(self, ring: PinnedRing, task: Task) -> None:
        kind, resident = task.kind, task.resident
        ring.stream.wait(resident.ready)
        if not resident.has_kernels or kind in (TaskKind.to_host, TaskKind.from_host):
            copies.copy(ring, task, (resident.source, resident.target, *(resident.share or ())[:1]))
        elif kind is TaskKind.encode:
            steps.encode(ring, task, self._fetch)
        else:
            program = _native.Decoding(task) if kind is TaskKind.decode else _native.RangeFinding(task)
            program.finish(steps.output_of(ring, program))

    def _fetch(self, buffer: Buffer) -> memoryview:
        return self.call(lambda ring: ring.download(buffer))

    def _fail(self, error: Exception, follows_collective: bool) -> None:
        if self._closed.wait(_VERDICT_SECONDS * follows_collective):
            return
        self._failure = error if isinstance(error, PsrtError) else PsrtError(f"work on the GPU failed: {error!r}")
        self._refuse()

    def _refuse(self) -> None:
        if self._failure and not self._closed.is_set():
            self._owner().fail_job(type(self._failure)(str(self._failure)))

    def close(self, failed: bool) -> None:
        self._closed.set()
        self.queues.close()
        for thread in () if failed else self._threads:
            thread.join(_CLOSING_SECONDS)
