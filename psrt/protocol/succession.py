"""The part of the wire contract by which a server takes over from the scheduler. A `term` is one scheduler's time."""

import hashlib
from typing import NamedTuple

# The kinds of entries. Only what a member has `SAID` is counted, and sent again to a successor that lacks it.
SAID, ASKED, LOST, TICKED, CONFIRMED = range(5)


def voter_of(member: bytes) -> int:
    """A member's own name is a secret, and long."""
    return int.from_bytes(hashlib.blake2b(member, digest_size=6).digest(), "little")


class Standby(NamedTuple):
    """A server that keeps a copy of the scheduler's state."""

    server: int
    voter: int
    address: str
    port: int


class Electorate(NamedTuple):
    standbys: tuple[Standby, ...]  # in the order in which they try to take over
    voters: tuple[int, ...]  # the servers, and one rank of each worker

    def has_majority(self, voters: set[int]) -> bool:
        return 2 * len(voters.intersection(self.voters)) > len(self.voters)

    def could_elect(self, voters: set[int]) -> bool:
        return any(standby.voter in voters for standby in self.standbys) and self.has_majority(voters)


class Electorates(NamedTuple):
    """The one in force, and then any that are proposed. A successor needs the majority of each."""

    job: str = ""
    term: int = 0
    version: int = 0
    pending: tuple[Electorate, ...] = ()

    @property
    def standbys(self) -> list[Standby]:
        newest = self.pending[-1].standbys if self.pending else ()
        return [standby for standby in newest if all(standby in electorate.standbys for electorate in self.pending)]

    @property
    def electable(self) -> set[int]:
        """The voters who are a standby in any of them."""
        return {standby.voter for electorate in self.pending for standby in electorate.standbys}


class Entry(NamedTuple):
    """One input of the scheduler's state machine."""

    kind: int
    peer: bytes
    frame: bytes
    now: float
    confirmed: int = 0


# A member and its scheduler


class Open(NamedTuple):
    """The first message in each direction. A member keeps its name from one scheduler to the next."""

    member: bytes
    host: str
    pid: int


class Log(NamedTuple):
    """Entries from number `first` on. Every standby has those below `stable`, so nobody else need keep them."""

    first: int
    entries: tuple[Entry, ...]
    stable: int
    settled: int = 0  # how many of the receiver's messages are among the stable ones
    wants_answer: bool = False


class Snapshot(NamedTuple):
    piece: bytes
    is_last: bool


class Logged(NamedTuple):
    end: int
    version: int  # of the electorates
    delivered: int
    has_copy: bool


class Disowned(NamedTuple):
    """Whatever listens at the scheduler's address does not know this connection."""


class Resigned(NamedTuple):
    reason: str


class Deserted(NamedTuple):
    """A standby has this member's vote."""

    member: bytes
    term: int


class Dismissed(NamedTuple):
    """The answer, if the job has gone on without that member."""

    member: bytes


# A member and a standby


class Vote(NamedTuple):
    """From now on the member follows no scheduler of an earlier term, and no other of this one."""

    term: int
    electorates: Electorates
    first: int
    entries: tuple[Entry, ...]
    delivered: int
    is_certain: bool  # it saw the scheduler's process end, which others can only infer from the silence


class Canvass(NamedTuple):
    """The standby is collecting votes for this term."""

    term: int


class Elected(NamedTuple):
    electorates: Electorates
    log: Log  # it replaces what the receiver has from its start on
    received: int  # of the receiver's messages


# Those who look for the scheduler


class Locate(NamedTuple):
    pass


class Location(NamedTuple):
    """Answers `Locate`; and any request for the scheduler that went elsewhere."""

    address: str  # empty if the sender is the scheduler
    port: int
    standbys: tuple[Standby, ...] = ()


class Succeeded(NamedTuple):
    """From a successor, to the address at which the job began."""

    key: str
    address: str
    port: int


SuccessionMessage = (
    Open | Electorates | Log | Snapshot | Logged | Disowned | Resigned | Deserted | Dismissed
    | Vote | Canvass | Elected | Locate | Location | Succeeded
)  # fmt: skip
