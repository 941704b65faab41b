"""What goes into the scheduler's state machine, and what comes out."""

from typing import NamedTuple

from psrt.errors import PsrtError
from psrt.protocol.messages import Message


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
