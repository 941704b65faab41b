"""A thread that is there before it is needed, since an interpreter that is exiting starts none."""

import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
_Chore = tuple[Future[Any], Callable[..., Any], tuple[Any, ...]]


class Chores:
    """Its thread ends when it is collected."""

    def __init__(self, name: str) -> None:
        self._queue: queue.SimpleQueue[_Chore | None] = queue.SimpleQueue()
        threading.Thread(target=_serve, args=[self._queue], name=name, daemon=True).start()
        weakref.finalize(self, self._queue.put, None).atexit = False

    def start(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        outcome: Future[T] = Future()
        self._queue.put((outcome, function, arguments))
        return outcome


def _serve(chores: "queue.SimpleQueue[_Chore | None]") -> None:
    while chore := chores.get():
        try:
            chore[0].set_result(chore[1](*chore[2]))
        except Exception as error:
            chore[0].set_exception(error)
        del chore  # it holds device memory
