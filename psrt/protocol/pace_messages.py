"""The part of the wire contract by which workers train out of lockstep. `name` is an optimizer's."""

from typing import NamedTuple

WORKING, BLOCKED, FINISHED = "working", "blocked", "finished"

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


class Weights(NamedTuple):
    name: str
    generation: tuple[int, ...]
    shard: int
    request: int
    counts: tuple[int, ...]


TurnRequest = Ready | Overdue | CaughtUp | Activity
TurnAnswer = Opened | Hurry | Closed
PaceMessage = TurnRequest | TurnAnswer | Seed | Change | Weights
