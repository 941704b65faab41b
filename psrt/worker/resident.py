"""The seam for tensors that stay in a device's memory. psrt/cuda fills it."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from psrt.compression.plugin import Floats
from psrt.errors import PsrtError
from psrt.protocol.messages import Slot

if TYPE_CHECKING:
    from psrt.worker.operation import Operation
    from psrt.worker.transfer import Transfer

Then = Callable[[], None]

_DEVICE_OFFSETS = 1 << 40  # beyond any staging region, so that such a slot names a device


def device_slot(identity: int, chunks: int) -> Slot:
    return Slot(_DEVICE_OFFSETS + identity, 0, chunks, 0, chunks)


def devices_in(slots: Sequence[Slot]) -> list[int]:
    return [slot.offset - _DEVICE_OFFSETS for slot in slots if slot.offset >= _DEVICE_OFFSETS]


class Seat(NamedTuple):
    """A rank's part in one round."""

    position: int  # among the members
    members: int  # on its machine: one rank, or all
    machine: int
    leaves_machine: bool


class DeviceRounds(Protocol):
    """Calls come on the engine's thread and return at once. Each `then` runs there later."""

    identity: int
    fail_job: Callable[[PsrtError], None]  # the pipeline sets it

    def keeps(self, operation: "Operation") -> bool:
        """Whether kernels can do all that its phase and state need."""

    def shares_work(self, slots: Sequence[Slot]) -> bool:
        """Whether ranks with these slots can run a collective: each has its tensor on a device of its own."""

    def send(self, operation: "Operation", seat: Seat, then: Callable[["Transfer"], None]) -> None:
        """Reduces among the members and encodes this rank's share. If that stays here, the result is then in place."""

    def receive(self, transfer: "Transfer", then: Then) -> None:
        """Decodes what the servers returned."""

    def gather(self, operation: "Operation", seat: Seat, then: Then) -> None: ...

    def flush(self) -> None:
        """Starts what those three have collected. Members must collect and flush the same rounds in one order."""

    def find_ranges(self, operation: "Operation", out: Floats, then: Then) -> None: ...

    def move_to_host(self, operation: "Operation", then: Then) -> None:
        """Makes it an operation on host memory, with an `epilogue` that brings the result back."""

    def close(self, failed: bool) -> None: ...


class Resident(Protocol):
    """An operation's source and target on a device."""

    @property
    def rounds(self) -> DeviceRounds: ...

    def scaled(self, factor: float) -> "Resident":
        """The same, with the result multiplied on its way into the target."""
