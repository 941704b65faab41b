"""What goes into the scheduler's state machine, and what comes out."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from psrt.errors import PsrtError
from psrt.protocol.messages import Message, Register
from psrt.protocol.progress import Status


class MessageEvent(NamedTuple):
    peer: bytes
    message: Message


class PeerLostEvent(NamedTuple):
    peer: bytes
    has_exited: bool = False  # and is not merely out of reach


class TickEvent(NamedTuple):
    pass


class Send(NamedTuple):
    peer: bytes
    message: Message


class Warn(NamedTuple):
    text: str


class Exit(NamedTuple):
    error: PsrtError | None


Event = MessageEvent | PeerLostEvent | TickEvent
Action = Send | Warn | Exit


class Member(Protocol):
    peer: bytes
    identity: Register
    number: int


class Members(Protocol):
    job: str
    key: str
    epoch: int

    @property
    def servers(self) -> Sequence[Member]: ...

    @property
    def by_peer(self) -> Mapping[bytes, Member]: ...


class StateMachine(Protocol):
    @property
    def members(self) -> Members: ...

    @property
    def clients(self) -> set[bytes]: ...

    @property
    def awaits_time(self) -> bool: ...

    def status(self, now: float) -> Status: ...

    def knows(self, peer: bytes) -> bool: ...

    def is_changed_by(self, peer: bytes, message: Message) -> bool: ...

    def handle(self, event: Event, now: float) -> list[Action]: ...
