"""The part of the wire contract by which workers train out of lockstep. `name` is a synchronizer's."""

from typing import NamedTuple

# What a worker is doing. It is BLOCKED in a collective of the script's, and WAITING for one of these rounds.
WORKING, JOINING, BLOCKED, WAITING, SURVEYING, REGROUPING, FINISHED = ACTIVITIES = range(7)

# Workers and the scheduler. A worker pushes its rounds without asking, and is called for those that it would hold up.


class Offered(NamedTuple):
    """A worker has pushed this many rounds of its own accord."""

    name: str
    run: int
    rounds: int
    island: int  # the first of the ranks that step as one worker
    quorum: int  # 0 for all


class TurnWanted(NamedTuple):
    """An asynchronous worker has a change to add."""

    name: str
    run: int
    staleness: int


class Standing(NamedTuple):
    """Why a worker is not stepping, or that it is again."""

    name: str
    run: int
    activity: int
    clock: int


class Overdue(NamedTuple):
    """A worker is still waiting, for a turn or for the others to rest."""

    name: str
    run: int
    seconds: float
    limit: float


class Called(NamedTuple):
    """The receiver must push this many rounds, with zeros where it has nothing ready."""

    name: str
    run: int
    rounds: int
    late: bool  # it is working, and so has the grace time
    clock: int = 0  # of those that wait for it, if it has skipped steps


class Resumed(NamedTuple):
    """Grants a turn, or ends a rest. `together` if all rested alike, so that no round follows."""

    name: str
    together: bool
    whole: bool = True  # no member has left without resting


class Summoned(NamedTuple):
    """A worker waits to enter or to leave."""

    name: str


# Workers and servers


class Seed(NamedTuple):
    """A worker's copy of a shard of the weights, which is the payload."""

    name: str
    generation: tuple[int, ...]  # the run and the epoch; a server forgets the weights of earlier ones
    shard: int
    ranks: tuple[int, ...]  # who will send theirs
    counts: tuple[int, ...]  # by rank: how many of its changes the copy holds
    dtype: str


class Part(NamedTuple):
    tensor: bytes
    step: int
    first: int
    end: int


class Change(NamedTuple):
    """Asks for a shard, after the payload is added to it. The parts cover the shard, or there are none."""

    name: str
    generation: tuple[int, ...]
    shard: int
    request: int
    ordinal: int  # among the sender's changes, from 1
    parts: tuple[Part, ...]
    held: int  # how many changes, of all ranks, the sender's copy holds


class Added(NamedTuple):
    """A change as its sender encoded it."""

    sender: int
    parts: tuple[Part, ...]
    length: int


class Weights(NamedTuple):
    """The payload is the shard, or the changes that the asker's copy lacks, if those are smaller."""

    name: str
    generation: tuple[int, ...]
    shard: int
    request: int
    counts: tuple[int, ...]
    added: tuple[Added, ...] | None = None


PaceRequest = Offered | TurnWanted | Standing | Overdue
PaceAnswer = Called | Resumed | Summoned
PaceMessage = PaceRequest | PaceAnswer | Seed | Change | Weights
