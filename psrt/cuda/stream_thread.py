"""A thread that drives one stream, so that neither the engine nor the training loop ever waits for the GPU."""

import queue
import threading
from collections.abc import Callable
from typing import Any

from psrt.cuda.ring import PinnedRing
from psrt.worker.resident import TaskOwner


class StreamThread:
    def __init__(self, name: str, ring: PinnedRing, on_error: Callable[[TaskOwner, Exception], None]) -> None:
        self._ring, self._on_error = ring, on_error
        self._calls: queue.SimpleQueue[tuple[Any, ...] | None] = queue.SimpleQueue()
        # A daemon, since a collective with a dead peer never ends.
        self._thread = threading.Thread(target=self._run, name=f"psrt-gpu-{name}", daemon=True)
        self._thread.start()

    def put(self, work: Callable[..., None], owner: TaskOwner, *arguments: object) -> None:
        """Queues `work(ring, owner, *arguments)`. The first error ends the thread."""
        self._calls.put((work, owner, arguments))

    def close(self, seconds: float) -> None:
        self._calls.put(None)
        if seconds:
            self._thread.join(seconds)

    def _run(self) -> None:
        while call := self._calls.get():
            try:
                call[0](self._ring, call[1], *call[2])
            except Exception as error:
                return self._on_error(call[1], error)
            del call  # it holds device memory
