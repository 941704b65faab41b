"""The scheduler's state, with what each member has sent and is owed. The same entries give the same replica."""

from dataclasses import dataclass, field

from psrt.consensus import snapshot
from psrt.consensus.actions import Action, Event, Exit, MessageEvent, PeerLostEvent, Send, StateMachine, TickEvent
from psrt.errors import ProtocolError
from psrt.protocol import wire
from psrt.protocol.messages import Message, Register, is_counted
from psrt.protocol.succession import CONFIRMED, LOST, SAID, TICKED, Entry, Snapshot


@dataclass
class Account:
    identity: Register
    received: int = 0
    confirmed: int = 0
    outbox: list[Message] = field(default_factory=list)  # what follows the confirmed messages


class Replica:
    def __init__(self, state: StateMachine, now: float) -> None:
        self.state, self.now = state, now
        self.accounts: dict[bytes, Account] = {}
        self.index = 0  # of the next entry
        self.is_over = False

    def apply(self, entry: Entry, message: Message | None = None) -> list[Action]:
        """`message` is the entry's, if the caller has it unpacked."""
        self.index, self.now = self.index + 1, entry.now
        if entry.kind == CONFIRMED:
            account = self.accounts[entry.peer]
            del account.outbox[: entry.confirmed - account.confirmed]
            account.confirmed = entry.confirmed
            return []
        actions = self.state.handle(self._event(entry, message), entry.now)
        for action in actions:
            if isinstance(action, Send) and action.peer in self.accounts and is_counted(action.message):
                self.accounts[action.peer].outbox.append(action.message)
            self.is_over |= isinstance(action, Exit)
        return actions

    def _event(self, entry: Entry, message: Message | None) -> Event:
        if entry.kind == TICKED:
            return TickEvent()
        if entry.kind == LOST:
            self.accounts.pop(entry.peer, None)
            return PeerLostEvent(entry.peer)
        message = wire.unpack(entry.frame) if message is None else message
        if entry.kind == SAID:
            if isinstance(message, Register):
                self.accounts.setdefault(entry.peer, Account(message))
            self.accounts[entry.peer].received += 1
        return MessageEvent(entry.peer, message)


class StandbyCopy:
    """It takes only stable entries, which no successor can undo."""

    def __init__(self) -> None:
        self.replica: Replica | None = None
        self._pieces: list[bytes] = []

    def exists(self) -> bool:
        return self.replica is not None

    def load(self, piece: Snapshot) -> None:
        self._pieces.append(piece.piece)
        if piece.is_last:
            loaded, self._pieces = snapshot.load(b"".join(self._pieces)), []
            if not isinstance(loaded, Replica):
                raise ProtocolError("the scheduler's snapshot holds something else")
            self.replica = loaded

    def apply(self, first: int, entries: list[Entry]) -> None:
        if self.replica and first > self.replica.index:
            self.replica = None  # this server is a standby no more
        if replica := self.replica:
            for entry in entries[replica.index - first :]:
                replica.apply(entry)

    def drop(self) -> None:
        self.replica, self._pieces = None, []
