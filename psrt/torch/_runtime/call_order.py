"""Names for calls that match by their order.

A future's callbacks run on several threads, in an order that differs between ranks. So the calls that they make
are not numbered among the program's own, but after the call whose future it is.
"""

import threading
import weakref
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from psrt.torch._patches import future_callbacks
from psrt.torch._patches.callers import is_checkpoint_thread

# Names come round again, so that no table grows with the length of the run.
_NAMES_PER_SEQUENCE = 128
_CAUSES_PER_SEQUENCE = 4096  # this many futures may have callbacks to run at once
_LONGEST_CAUSE = 100


@dataclass(slots=True)
class Cause:
    """A call, as its future and all that are chained on it know it."""

    sequence: str
    number: int
    ranks: tuple[int, ...]  # empty for everyone
    effects: Counter[str] | None = None  # its callbacks' calls so far, by sequence

    def reaches(self, ranks: tuple[int, ...]) -> bool:
        return not self.ranks or (bool(ranks) and set(ranks) <= set(self.ranks))

    def __str__(self) -> str:
        text = f"{self.sequence} #{self.number % _CAUSES_PER_SEQUENCE}"
        return text if len(text) <= _LONGEST_CAUSE else f"earlier calls #{zlib.crc32(text.encode()) & 0xFFFF}"


@dataclass(slots=True)
class _Callbacks:
    """Those of one future."""

    cause: Cause
    unfinished: list[threading.Event] = field(default_factory=list)


class _Running(threading.local):
    cause: Cause | None = None
    earlier_callbacks: tuple[threading.Event, ...] = ()


_running = _Running()
_of_future: "weakref.WeakKeyDictionary[Any, _Callbacks]" = weakref.WeakKeyDictionary()


def next_call(sequence: str, ranks: tuple[int, ...], next_number: Callable[[str], int]) -> tuple[str, Cause]:
    """A name for the call, and what to hand to `trace` if it gets a future."""
    cause = _running.cause
    if cause is not None and cause.reaches(ranks):
        # A callback that is added to a finished future starts at once, perhaps while earlier ones are running.
        for finished in _running.earlier_callbacks:
            finished.wait()
        effects = cause.effects = cause.effects or Counter()
        number, effects[sequence] = effects[sequence], effects[sequence] + 1
        sequence = f"after {cause}, {sequence}"
    else:
        if is_checkpoint_thread():
            sequence = f"a checkpoint's {sequence}"
        number = next_number(sequence)
    return f"{sequence} #{number % _NAMES_PER_SEQUENCE}", Cause(sequence, number, ranks)


def trace(future: Any, cause: Cause) -> None:
    future_callbacks.intercept(_add_callback)
    _of_future[future] = _Callbacks(cause)


def _add_callback(future: Any, callback: Callable[[Any], Any], add: Callable[[Callable[[Any], Any]], Any]) -> Any:
    """A future that psrt did not make, such as `collect_all`'s, belongs to the callback that is adding to it."""
    callbacks = _of_future.get(future) or (_running.cause and _Callbacks(_running.cause))
    if not callbacks:
        return add(callback)
    cause, finished = callbacks.cause, threading.Event()
    # One that adds another to its own future is not waited for, since it runs that one itself.
    earlier = () if _running.cause is cause else tuple(e for e in callbacks.unfinished if not e.is_set())
    callbacks.unfinished = [*earlier, finished]

    def run(done: Any) -> Any:
        outer = _running.cause, _running.earlier_callbacks
        _running.cause, _running.earlier_callbacks = cause, earlier
        try:
            return callback(done)
        finally:
            _running.cause, _running.earlier_callbacks = outer
            finished.set()

    if (chained := add(run)) is not None:
        trace(chained, cause)
    return chained
