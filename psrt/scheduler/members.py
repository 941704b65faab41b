"""Who belongs to the job in this epoch, and telling them so."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from psrt.consensus.actions import Action, Send
from psrt.protocol.messages import Endpoint, Register, Roster
from psrt.scheduler.registration import Arrival, describe


@dataclass(eq=False)
class Member:
    peer: bytes
    identity: Register
    number: int  # never reused. A server's is also its rank
    rank: int = -1
    machine: int = -1

    def __str__(self) -> str:
        return describe(self.identity, self.rank)


class Members:
    """Ranks stand still within a generation. A machine that dies is absent until the next one renumbers the rest."""

    def __init__(self, job: str, key: str = "") -> None:
        self.job, self.key = job, key
        self.epoch = self.generation = -1
        self.by_peer: dict[bytes, Member] = {}  # those who are still connected
        self.servers: list[Member] = []
        self.machines: list[list[Member]] = []
        self.workers: list[Member] = []  # by rank
        self.absent: set[int] = set()
        self._workers_so_far = self._servers_so_far = 0
        self._placed_for: tuple[str, ...] | None = None
        self._unconfirmed: set[bytes] = set()

    def add_server(self, peer: bytes, identity: Register) -> Member:
        number, self._servers_so_far = self._servers_so_far, self._servers_so_far + 1
        self.by_peer[peer] = member = Member(peer, identity, number, number)
        self.servers.append(member)
        self._placed_for = None
        return member

    def remove_server(self, member: Member) -> None:
        self.servers.remove(member)
        del self.by_peer[member.peer]
        self._placed_for = None

    def regroup(self, newcomers: Iterable[Sequence[Arrival]]) -> None:
        """Starts a generation of the machines that are left, and then the newcomers."""
        self.machines = [ranks for ranks in self.machines if ranks[0].peer in self.by_peer]
        for arrivals in newcomers:
            self.machines.append([Member(*arrival, n) for n, arrival in enumerate(arrivals, self._workers_so_far)])
            self._workers_so_far += len(arrivals)
        self.workers, self.absent = [], set()
        for machine, ranks in enumerate(self.machines):
            for member in ranks:
                member.rank, member.machine, self.by_peer[member.peer] = len(self.workers), machine, member
                self.workers.append(member)
        self.generation += 1

    @property
    def is_settled(self) -> bool:
        """Whether every server has begun the epoch, with its residuals in place."""
        return not self._unconfirmed

    def connected_workers(self) -> list[Member]:
        return [member for member in self.workers if member.peer in self.by_peer]

    def endpoints(self) -> tuple[Endpoint, ...]:
        return tuple(Endpoint(server.identity.address, server.identity.port, server.number) for server in self.servers)

    def new_epoch(self) -> list[Action]:
        """Servers learn of it first, so that no worker's message is ever ahead of them."""
        self.epoch += 1
        # Placement moves only with the servers, since moving residuals takes time.
        self._placed_for = self._placed_for or tuple(ranks[0].identity.address for ranks in self.machines)
        self._unconfirmed = {server.peer for server in self.servers if self.epoch}
        return self._rosters(self.servers) + ([] if self._unconfirmed else self._rosters(self.connected_workers()))

    def confirm(self, server: Member, epoch: int) -> list[Action]:
        if epoch != self.epoch or server.peer not in self._unconfirmed:
            return []
        self._unconfirmed.remove(server.peer)
        return [] if self._unconfirmed else self._rosters(self.connected_workers())

    def _rosters(self, receivers: Iterable[Member]) -> list[Action]:
        shared = Roster(
            self.job,
            self.epoch,
            rank=0,
            local_sizes=tuple(map(len, self.machines)),
            machine_addresses=self._placed_for or (),
            servers=self.endpoints(),
            generation=self.generation,
            members=tuple(member.number if member.peer in self.by_peer else -1 for member in self.workers),
            absent=tuple(sorted(self.absent)),
            key=self.key,
        )
        staging = [tuple(m.identity.staging for m in ranks if m.identity.staging) for ranks in self.machines]
        return [
            Send(
                member.peer,
                shared._replace(rank=member.rank, staging=staging[member.machine] if member.machine >= 0 else ()),
            )
            for member in receivers
        ]
