"""Requests to the engine, and their outcomes."""

import time
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from psrt import _native
from psrt.compression.state import UNKNOWN_SCALE
from psrt.errors import PsrtError
from psrt.protocol import wire
from psrt.protocol.messages import Abort, TensorSpec
from psrt.worker import interrupts
from psrt.worker.registry import registered
from psrt.worker.resident import Resident


class Request:
    """One call into the core, for one tensor or for many."""

    __slots__ = ("name", "ticket")

    name: str  # of its first tensor
    ticket: _native.Ticket

    @property
    def done(self) -> bool:
        return self.ticket.done

    @property
    def finite(self) -> bool:
        return self.ticket.finite

    @property
    def error(self) -> PsrtError | None:
        error = self.ticket.error
        return wire.error_from(Abort(*error)) if error else None

    def wait(self, seconds: float | None = None) -> bool:
        """False if `seconds` passed first. Raises the request's error."""
        ticket = self.ticket
        if seconds is None:
            interrupts.await_success(ticket.wait)
        else:
            deadline = time.monotonic() + seconds
            while not ticket.wait(max(0.0, min(interrupts.SIGNAL_SECONDS, deadline - time.monotonic()))):
                if time.monotonic() >= deadline:
                    return False
        if error := self.error:
            raise error
        return True


class Operation(Request):
    """`source` and `target` are the whole tensor's bytes, and may be the same memory.

    A rank without a source contributes nothing, and one without a target gets no values back.
    `gives` and `wants` narrow those to a range of bytes. Outside `gives`, the source must be zero.
    A tensor on a device has a `resident` in place of both.
    """

    __slots__ = ()

    def __init__(
        self,
        tensor: TensorSpec,
        source: memoryview | None,
        target: memoryview | None,
        *,
        resident: Resident | None = None,
        priority: int = 0,  # higher travels first
        step: int | None = None,  # kept steps; by default, the earlier rounds of this name that were finite
        scale: float = UNKNOWN_SCALE,
        gives: tuple[int, int] | None = None,
        wants: tuple[int, int] | None = None,
        checks_finite: bool = False,
    ) -> None:
        self.name, on_device = tensor.name, resident.fields() if resident else None
        self.ticket = _native.Ticket.single(
            registered(tensor), source, target, on_device, priority, step, scale, gives, wants, checks_finite
        )


class TensorList:
    """The tensors that lie end to end in a bucket."""

    def __init__(self, tensors: Sequence[TensorSpec]) -> None:
        self.name, self.native = tensors[0].name, _native.TensorList([registered(tensor) for tensor in tensors])


class Bucket(Request):
    """In place. Priorities rise from `priority` along the tensors, and `steps` has a value for each."""

    __slots__ = ()

    def __init__(
        self,
        tensors: TensorList,
        memory: memoryview | Resident,
        priority: int,
        steps: NDArray[np.int64],
        scale: float,
        checks_finite: bool,
        gives: bool = True,
        wants: bool = True,
    ) -> None:
        self.name = tensors.name
        if isinstance(memory, memoryview):
            host, on_device, shares = memory, None, None
        else:
            host, on_device, shares = None, memory.fields(), memory.share_fields()
        settings = priority, steps, scale, checks_finite, gives, wants
        self.ticket = _native.Ticket.bucket(tensors.native, host, on_device, shares, *settings)
