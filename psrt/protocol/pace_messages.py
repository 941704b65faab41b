"""The part of the wire contract by which workers train out of lockstep. `name` is an optimizer's."""

from typing import NamedTuple

WORKING, BLOCKED, FINISHED = "working", "blocked", "finished"
JOINING, WAITING, PAUSED = "joining", "waiting", "paused"  # only with local steps

# Workers and the scheduler


class Ready(NamedTuple):
    """A worker wants a turn."""

    name: str
    needed: int  # how many ready workers open a round
    staleness: int
    shared: bool  # whether the other workers take part in the round, too
    settings: str  # the optimizer's hyperparameters


class Overdue(NamedTuple):
    """A worker is still waiting, for a turn or for the others to finish."""

    name: str
    seconds: float
    limit: float
    past_deadline: bool


class Opened(NamedTuple):
    name: str
    contributors: tuple[int, ...]
    settings: str


class Hurry(NamedTuple):
    """The receiver holds the others up until it has applied this many rounds."""

    name: str
    rounds: int


class CaughtUp(NamedTuple):
    name: str
    rounds: int


class Activity(NamedTuple):
    name: str
    activity: str


class Closed(NamedTuple):
    """Every worker has finished, and no round will open until they start again."""

    name: str


# Local steps. A worker pushes its rounds without asking, and the scheduler calls for those that it would hold up.


class Offered(NamedTuple):
    """A worker has pushed this many rounds of its own accord."""

    name: str
    run: int
    rounds: int
    island: int  # the first of the ranks that step as one worker
    quorum: int  # 0 for all


class Standing(NamedTuple):
    """Why a worker is not stepping, or that it is again."""

    name: str
    run: int
    activity: str
    clock: int
    seconds: float = 0.0  # for which it has rested without news
    limit: float = 0.0


class Called(NamedTuple):
    """The receiver must push this many rounds, with zeros where it has nothing ready."""

    name: str
    run: int
    rounds: int
    late: bool  # it is working, and so has the grace time
    clock: int = 0  # of those that wait for it, if it has skipped steps


class Met(NamedTuple):
    """Ends a rest. `together` if all had paused or all had finished, so that no round follows."""

    name: str
    together: bool
    whole: bool = True  # no member has left without resting


class Arriving(NamedTuple):
    """A newcomer waits to be admitted."""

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


TurnRequest = Ready | Overdue | CaughtUp | Activity
StreamRequest = Offered | Standing
TurnAnswer = Opened | Hurry | Closed | Called | Met | Arriving
PaceMessage = TurnRequest | StreamRequest | TurnAnswer | Seed | Change | Weights
