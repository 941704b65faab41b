"""Work in flight: some requests to the engine, and what turns their bytes into a result."""

import functools
import itertools
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

import torch

from psrt.errors import PeerTimeoutError
from psrt.torch._runtime import call_order
from psrt.worker.engine import Engine
from psrt.worker.operation import Request

T = TypeVar("T")
Submit = Callable[[Sequence[Request]], object]


@functools.cache
def _callback_threads() -> ThreadPoolExecutor:
    # Users' callbacks may wait for further collectives, so they get threads that are neither the engine's nor few.
    return ThreadPoolExecutor(256, "psrt-callback")


def on_callback_thread(callback: Callable[[], None]) -> None:
    try:
        _callback_threads().submit(callback)
    except RuntimeError:  # the interpreter is exiting
        callback()


class Handle(Generic[T]):
    def __init__(
        self, engine: Engine, operations: Sequence[Request], finish: Callable[[], T], submit: Submit | None = None
    ) -> None:
        """Submits the operations, by default to the engine. `finish` runs once, after all have succeeded."""
        self._engine, self.operations = engine, operations
        self._finish: Callable[[], T] | None = finish
        self._finishing = threading.Lock()
        (submit or engine.submit)(operations)

    def done(self) -> bool:
        """Once this is true, the result is in place, or `wait` raises."""
        if not all(operation.done for operation in self.operations):
            return False
        if not any(operation.error for operation in self.operations):
            self._result()
        return True

    def wait(self, seconds: float | None = None) -> T:
        if seconds is None:
            self._engine.wait(self.operations)
        else:
            deadline = time.monotonic() + seconds
            for operation in self.operations:
                if not operation.wait(max(0.0, deadline - time.monotonic())):
                    raise PeerTimeoutError(f"{operation.name!r} is still under way after the timeout of {seconds:g} s")
        return self._result()

    def _result(self) -> T:
        with self._finishing:
            if self._finish:
                self._value, self._finish = self._finish(), None
        return self._value

    def _result_or_error(self, _: object) -> T:
        for operation in self.operations:
            operation.wait()
        return self._result()

    def future(self, inline: bool = False, cause: call_order.Cause | None = None) -> "torch.futures.Future[T]":
        """With `inline`, the engine's thread completes it, so nothing chained on it may block."""
        trigger: torch.futures.Future[Any] = torch.futures.Future()
        # An error set directly on a future crashes DDP's reducer; one raised in a continuation reaches it intact.
        future = trigger.then(self._result_or_error)
        if cause:
            call_order.trace(future, cause)
        fire = functools.partial(trigger.set_result, None)
        awaited, arrivals = [operation for operation in self.operations if not operation.done], itertools.count(1)

        def count() -> None:
            if next(arrivals) == len(awaited):
                fire() if inline else on_callback_thread(fire)

        for operation in awaited:
            self._engine.when_done(operation, count)
        if not awaited:
            fire()
        return future
