"""Running something when the outermost backward pass ends."""

import functools
from collections.abc import Callable
from typing import Any

from psrt.torch import _compat
from psrt.worker.interrupts import interruptible


class BackwardEnd:
    """Reentrant checkpointing nests backward passes, and the end of an inner one is too early."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        self._requested_in: int | None = None
        self._unfinished: set[int] = set()

    def request(self) -> None:
        """Call during backward. The callback may run more than once for a pass."""
        task = _compat.backward_pass_number()
        if task != self._requested_in:
            self._requested_in = task
            self._unfinished.add(task)
            _compat.last_after_backward(interruptible(functools.partial(self._on_task_end, task)))

    def take_failure(self) -> bool:
        """Whether a pass has raised since the last call. Call it in the callback, or outside backward."""
        unfinished, self._unfinished = self._unfinished, set()
        return bool(unfinished)

    def _on_task_end(self, task: int) -> None:
        self._unfinished.discard(task)
        self._requested_in = None
        enclosing = _compat.running_autograd_node()
        if enclosing is None:
            return self._callback()

        def after_enclosing(*_: Any) -> None:
            hook.remove()
            self.request()

        hook = enclosing.register_hook(after_enclosing)
