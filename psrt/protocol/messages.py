"""Control messages. Any change to them raises PROTOCOL_VERSION, in csrc/core/frames.h, which has the data messages."""

from typing import NamedTuple, get_args

from psrt import _native
from psrt.protocol.object_messages import ObjectMessage
from psrt.protocol.pace_messages import PaceMessage
from psrt.protocol.progress import Progress, Status, StatusRequest
from psrt.protocol.succession import SuccessionMessage

PROTOCOL_VERSION = _native.PROTOCOL_VERSION

SERVER_RESIDUAL = " (server residual)"
# Who submits a tensor: the script, the engine alone, or a pace, whose engine may stand in for its script.
BY_SCRIPT, BY_ENGINE, BY_PACE = range(3)


class ShrinkingRanks(tuple[int, ...]):
    """Ranks that go on without their dead, as a round of everyone does. A round of any others then fails."""


class TensorSpec(NamedTuple):
    """What all ranks must agree on. It travels packed, so that peers compare it as bytes."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    op: str
    codec: str = "none"
    ranks: tuple[int, ...] = ()  # who takes part, rising; empty for everyone
    label: str = ""  # anything else to agree on, in words
    root: int = -1  # of a broadcast
    origin: int = BY_SCRIPT

    @property
    def owner(self) -> str:
        """The name that decides placement. A residual that is being moved goes where its tensor does."""
        return self.name.partition(SERVER_RESIDUAL)[0]


class SharedRegion(NamedTuple):
    """Where another process of this host can open a memory file."""

    pid: int
    descriptor: int
    token: str


# Any connection, before all else, if the job has a token


class Knock(NamedTuple):
    pass


class Challenge(NamedTuple):
    challenge: bytes


class Proof(NamedTuple):
    answer: bytes
    challenge: bytes  # for the service in turn


class Admitted(NamedTuple):
    answer: bytes


# Members and the scheduler


class Register(NamedTuple):
    role: str
    machines: int
    servers: int
    hostname: str
    pid: int
    address: str
    port: int = 0
    machine: int = 0
    local_rank: int = 0
    local_size: int = 1
    staging: SharedRegion | None = None
    min_workers: int = 0
    resumes: bool = False
    host: str = ""  # equal for the processes of one host
    key: str = ""  # of the job that it left in order to resume


class Endpoint(NamedTuple):
    address: str
    port: int
    number: int = 0


class Waitlisted(NamedTuple):
    """The job is running. This is the place that the newcomer can expect."""

    rank: int
    size: int
    servers: tuple[Endpoint, ...] = ()  # it must reach them all. It is told again when they change


class Ready(NamedTuple):
    """A newcomer has reached its first step boundary, and these servers."""

    servers: tuple[int, ...] = ()


class Missing(NamedTuple):
    """Who has yet to register."""

    text: str


class Roster(NamedTuple):
    """An epoch begins."""

    job: str
    epoch: int
    rank: int  # among the workers, or a server's number
    local_sizes: tuple[int, ...]
    machine_addresses: tuple[str, ...]  # those that placement is balanced for
    servers: tuple[Endpoint, ...]
    staging: tuple[SharedRegion, ...] = ()  # of the ranks on the receiver's machine
    generation: int = 0  # ranks and rounds are numbered afresh when it changes
    members: tuple[int, ...] = ()  # by rank: a number that is never reused, or -1 once the rank has gone
    absent: tuple[int, ...] = ()  # machines that rounds no longer wait for
    key: str = ""  # a secret that only members learn


class Rostered(NamedTuple):
    """A server has begun the epoch."""

    epoch: int


class Dropped(NamedTuple):
    """A worker's connection to a server was mended, so messages may have been lost."""

    server: int


class Unreachable(NamedTuple):
    servers: tuple[int, ...]
    drops_large_packets: bool = False


class Ping(NamedTuple):
    """Counts of numbered messages. The scheduler answers with its own."""

    sent: int = 0
    received: int = 0
    missing: bool = False  # send again what follows those received


class Barrier(NamedTuple):
    """A worker has arrived; from the scheduler, all have."""

    round: int
    regroups: bool = False  # a step boundary, at which the members may change
    leaves: bool = False  # and the sender's machine goes


class Stall(NamedTuple):
    name: str
    round: int
    label: str
    ranks: tuple[int, ...]
    seconds: float
    limit: float
    servers: tuple[int, ...]  # those that owe a result
    origin: int = BY_SCRIPT


class Waiting(NamedTuple):
    """What a worker has long been waiting for. Those who do not report a round have not submitted it."""

    stalls: tuple[Stall, ...]


class Notice(NamedTuple):
    text: str


class Patience(NamedTuple):
    """A script's timeout, for which a silent peer is awaited. The scheduler passes it on to every member."""

    seconds: float


class RoundCount(NamedTuple):
    name: str
    rounds: int


class Leave(NamedTuple):
    """The worker will submit nothing beyond these rounds."""

    submitted: tuple[RoundCount, ...]
    resumes: bool = False
    lingers: bool = False  # its engine goes on pushing zeros in its paces' rounds


class Goodbye(NamedTuple):
    """A leaving worker has all its results; from the scheduler, the receiver may exit."""

    lingers: bool = False  # it has codec state, which a rank that is still running may want to save
    epoch: int = 0  # void in a later one, whose recovery the worker has to take part in


class StatePart(NamedTuple):
    name: str
    step: int
    slot: str
    start: int
    end: int


class StateRequest(NamedTuple):
    """The scheduler passes it on to the holder."""

    holder: int
    collector: int
    parts: tuple[StatePart, ...]


class Release(NamedTuple):
    """A worker's wrapper is gone; from the scheduler, that of each of its ranks is, so drop its codec state."""

    wrapper: str
    ranks: tuple[int, ...]  # empty for everyone


class WatchSends(NamedTuple):
    """The scheduler passes it on to the sender, which from then on reports its sends to the receiver."""

    sender: int
    receiver: int
    channel: str


class SendCount(NamedTuple):
    sender: int
    receiver: int
    channel: str
    sends: int


class SenderLeft(NamedTuple):
    sender: int


class Join(NamedTuple):
    """A worker has run out of batches; from the scheduler, some worker has, so send demands."""


class Demand(NamedTuple):
    tensor: bytes
    round: int
    step: int
    scale: float = 1.0


class Demands(NamedTuple):
    """Rounds under way, which the ranks that have joined must answer."""

    demands: tuple[Demand, ...]


class Joined(NamedTuple):
    last_rank: int


class StoreRequest(NamedTuple):
    number: int
    verb: str
    key: str
    value: bytes
    expected: bytes


class StoreAnswer(NamedTuple):
    number: int
    value: bytes


class Abort(NamedTuple):
    """The job has failed."""

    error: str  # a class of psrt.errors
    text: str


# Workers and servers


class Hello(NamedTuple):
    key: str
    member: int
    same_host: bool
    connection: int = 0  # a worker may open several to one server


class Welcome(NamedTuple):
    region: SharedRegion | None


class Attached(NamedTuple):
    """The worker has opened the region, so results may travel through it."""


# Servers among themselves


class Residual(NamedTuple):
    """Of chunks that have moved to the receiver. The payload is the kept values, and then the candidate's."""

    key: str
    epoch: int  # in which they moved
    tensor: bytes
    first: int
    lineage: int
    step: int
    kept_scale: float
    candidate_scale: float
    kept_bytes: int


Message = (
    Abort | Register | Missing | Roster | Ping | Barrier | Waiting | Notice | Leave | Goodbye
    | Join | Demands | Joined | StoreRequest | StoreAnswer | StateRequest
    | Hello | Welcome | Attached
    | Knock | Challenge | Proof | Admitted | Waitlisted | Ready | Rostered | Dropped | Unreachable
    | Progress | StatusRequest | Status
    | PaceMessage | ObjectMessage
    | Release | WatchSends | SendCount | SenderLeft
    | SuccessionMessage | Residual | Patience
)  # fmt: skip

_UNCOUNTED = frozenset([*get_args(SuccessionMessage), Progress, Waiting, StatusRequest, Status, Missing, Notice])


def is_counted(message: Message) -> bool:
    """Whether it must arrive exactly once, even if the scheduler changes meanwhile."""
    return type(message) not in _UNCOUNTED
