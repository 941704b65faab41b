"""A thread that drives one stream, so that neither the engine nor the training loop ever waits for the GPU."""

import queue
import threading
from collections.abc import Callable

from psrt.cuda.channel import Channel

Task = Callable[[Channel], None]


class Lane:
    def __init__(self, name: str, channel: Channel, on_error: Callable[[Exception], None]) -> None:
        self._channel, self._on_error = channel, on_error
        self._tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        # A daemon, since a collective with a dead peer never ends.
        self._thread = threading.Thread(target=self._run, name=f"psrt-gpu-{name}", daemon=True)
        self._thread.start()

    def put(self, task: Task) -> None:
        self._tasks.put(task)

    def close(self, seconds: float) -> None:
        self._tasks.put(None)
        if seconds:
            self._thread.join(seconds)

    def _run(self) -> None:
        while task := self._tasks.get():
            try:
                task(self._channel)
            except Exception as error:
                return self._on_error(error)
            del task  # it holds device memory
