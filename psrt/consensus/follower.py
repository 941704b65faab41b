"""A member's side of the succession, as a state machine: what it keeps for a successor, and whom it votes for."""

import collections
from typing import NamedTuple

from psrt.consensus.replica import StandbyCopy
from psrt.errors import OUTAGE_HINT, PeerLostError
from psrt.protocol.messages import Message, Register, is_counted
from psrt.protocol.succession import (
    Canvass,
    Elected,
    Electorates,
    Entry,
    Location,
    Log,
    Logged,
    Resigned,
    Snapshot,
    Standby,
    Vote,
    voter_of,
)


class Dial(NamedTuple):
    """Close the connection, and send what follows on a new one."""

    address: str
    port: int
    server: int = -1


class Follower:
    """Its owner sends what appears in `outgoing`, in order."""

    def __init__(self, member: bytes, patience: float, copy: StandbyCopy | None = None) -> None:
        self.member, self._patience, self._copy = member, patience, copy
        self.outgoing: list[Message | Dial] = []
        self.term, self.electorates = 0, Electorates()
        self._first, self._entries = 0, list[Entry]()
        self._delivered = self._settled = 0
        self._unsettled: collections.deque[Message] = collections.deque()
        self._registration: Register | None = None
        self.candidate: Standby | None = None  # while it has no scheduler
        self._untried, self._silent = list[Standby](), list[Standby]()
        self._deadline, self._loss, self._is_certain = 0.0, "", False

    def say(self, message: Message) -> None:
        if isinstance(message, Register):
            self._registration = message
        if is_counted(message):
            self._unsettled.append(message)
        if not self.candidate:
            self.outgoing.append(message)

    def hear(self, message: Message, now: float) -> bool:
        """Whether the message is for the member itself."""
        if isinstance(message, Log):
            self._extend(message)
        elif isinstance(message, Electorates):
            self.electorates, self.term = message, message.term
            self._acknowledge()
        elif isinstance(message, Snapshot) and self._copy:
            self._copy.load(message)
            if message.is_last:
                self._acknowledge()
        elif isinstance(message, Canvass):
            self._deadline = now + self._patience
            if self.candidate and message.term > self.term:
                self._vote(message.term)
        elif isinstance(message, Elected):
            if self.candidate and message.electorates.term >= self.term:
                self._follow(message)
        elif isinstance(message, Resigned):
            self.lose(message.reason, now)
        elif isinstance(message, Location):
            self.start_over(Dial(message.address, message.port))
        else:
            self._delivered += is_counted(message)
            return True
        return False

    def start_over(self, dial: Dial) -> None:
        """A newcomer has learnt that the scheduler is elsewhere."""
        if self._registration and not (self._delivered or self.candidate):
            self._settled, self._unsettled = 0, collections.deque([self._registration])
            self._first, self._entries, self.term, self.electorates = 0, [], 0, Electorates()
            self.outgoing += dial, self._registration

    def _extend(self, log: Log) -> None:
        if log.first > self._first + len(self._entries):
            self._first, self._entries = log.first, []
        self._entries[max(0, log.first - self._first) :] = log.entries[max(0, self._first - log.first) :]
        if (count := min(log.stable - self._first, len(self._entries))) > 0:
            if self._copy:
                self._copy.apply(self._first, self._entries[:count])
            del self._entries[:count]
            self._first += count
        self._settle(log.settled)
        if log.wants_answer:
            self._acknowledge()

    def _settle(self, count: int) -> None:
        while self._settled < count and self._unsettled:
            self._unsettled.popleft()
            self._settled += 1

    def _acknowledge(self) -> None:
        end, has_copy = self._first + len(self._entries), bool(self._copy and self._copy.exists())
        self.outgoing.append(Logged(end, self.electorates.version, self._delivered, has_copy))

    def lose(self, loss: str, now: float, is_certain: bool = False) -> None:
        """The scheduler is gone, or the standby that it was voting for. Raises if no other is left."""
        if not self.candidate:
            self._loss, self._is_certain, self._untried = loss, is_certain, self.electorates.standbys
            self._silent = []
        elif is_certain:  # it may have won over those that were merely slow
            self._untried, self._silent = self._untried + self._silent, []
        else:
            self._silent.append(self.candidate)
        if not self._untried:
            raise PeerLostError(self._loss + self._why_nobody_took_over())
        self.candidate, self._deadline = self._untried.pop(0), now + self._patience
        self.outgoing.append(Dial(self.candidate.address, self.candidate.port, self.candidate.server))
        self._vote(self.term + 1)

    def _why_nobody_took_over(self) -> str:
        if not self.electorates.electable:
            return ""
        count = len(self.electorates.pending[0].voters)
        return (
            f"; no server that this process can reach has taken over, which needs {count // 2 + 1} of the job's "
            f"{count} workers and servers{OUTAGE_HINT}"
        )

    def _vote(self, term: int) -> None:
        self.term, log = term, (self._first, tuple(self._entries))
        self.outgoing.append(Vote(term, self.electorates, *log, self._delivered, self._is_certain))

    def tick(self, now: float) -> None:
        if self.candidate and now >= self._deadline:
            self.lose("", now)

    def _follow(self, elected: Elected) -> None:
        self.candidate, self.term, self.electorates = None, elected.electorates.term, elected.electorates
        if self._copy and voter_of(self.member) not in self.electorates.electable:
            self._copy.drop()  # it may hold entries that the successor lacks
        self._extend(elected.log)
        self.outgoing += list(self._unsettled)[elected.received - self._settled :]
