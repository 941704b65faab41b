"""What the backend's calls return."""

# mypy: disable-error-code="override"

import datetime
import time
from concurrent import futures
from typing import Any

import torch

from psrt.errors import PeerLostError, PeerTimeoutError
from psrt.torch import _compat
from psrt.torch._c10d.collectives import Collective, Group
from psrt.torch._c10d.handle import Handle, on_callback_thread
from psrt.torch._runtime.buffers import on_host, write_back
from psrt.torch._runtime.call_order import Cause
from psrt.worker.sends import Wish

_FAILURE_CHECK_SECONDS = 0.1


def _seconds(timeout: datetime.timedelta | None) -> float | None:
    return timeout.total_seconds() if timeout else None  # zero means no limit


class Work(_compat.Work):
    cause: Cause | None = None
    profiled: Any = None  # a future that completes when its profiler event has ended

    def __init__(self, handle: Handle[list[torch.Tensor]], sender: int = -1) -> None:
        super().__init__()
        self._handle, self._sender = handle, sender

    def sender(self) -> int:
        return self._sender

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        self._handle.wait(_seconds(timeout))
        if self.profiled is not None:
            self.profiled.wait()
        return True

    def is_completed(self) -> bool:
        return self._handle.done()

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def exception(self) -> Any:
        return next((operation.error for operation in self._handle.operations if operation.error), None)

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._handle.wait()

    def get_future(self) -> "torch.futures.Future[Any]":
        return self._handle.future(cause=self.cause)


class ReceiveFromAny(Work):
    """The receive itself starts once some rank has sent."""

    def __init__(self, group: Group, channel: str, tensor: torch.Tensor) -> None:
        _compat.Work.__init__(self)
        self._group, self._channel, self._tensor, self._host = group, channel, tensor, on_host(tensor)
        self._started: futures.Future[None] = futures.Future()
        self._wish = Wish(channel, [rank for rank in group.members if rank != group.engine.rank], self._receive_from)
        group.engine.sends.wish(self._wish)

    def _receive_from(self, rank: int | None) -> None:
        if rank is None:
            return self._started.set_exception(PeerLostError(f"no rank is left to send on {self._channel!r}"))
        group, host = self._group, self._host
        group.engine.sends.count_receive(self._channel, rank)
        collectives = [group.transfer(self._channel, host, rank, group.engine.rank)]
        collectives.append(Collective([], lambda: write_back(host, self._tensor)))
        self._handle, self._sender = group.start(collectives, [self._tensor]), group.members.index(rank)
        self._started.set_result(None)

    def _await_start(self, seconds: float | None) -> None:
        """A receive that times out takes no later message."""
        engine = self._group.engine
        limit = seconds or self._group.timeout or engine.config.timeout
        deadline = time.monotonic() + limit
        while not futures.wait([self._started], _FAILURE_CHECK_SECONDS).done:
            engine.submit([])  # raises once the job has failed
            if time.monotonic() > deadline and engine.sends.withdraw(self._wish):
                error = PeerTimeoutError(f"no rank has sent on {self._channel!r} within the timeout of {limit:g} s")
                self._started.set_exception(error)
        self._started.result()

    def sender(self) -> int:
        self._await_start(None)
        return self._sender

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        self._await_start(_seconds(timeout))
        return super().wait(timeout)

    def is_completed(self) -> bool:
        return self._started.done() and (self._started.exception() is not None or super().is_completed())

    def exception(self) -> Any:
        return (self._started.exception() or super().exception()) if self._started.done() else None

    def get_future(self) -> "torch.futures.Future[Any]":
        trigger: torch.futures.Future[Any] = torch.futures.Future()
        future = trigger.then(lambda _: self._received())
        on_callback_thread(lambda: trigger.set_result(None))
        return future

    def _received(self) -> list[torch.Tensor]:
        """Without waiting for the profiler's event, which ends after this."""
        self._await_start(None)
        return self._handle.wait()
