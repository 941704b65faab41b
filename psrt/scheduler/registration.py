"""Who has registered, and who is missing."""

from typing import NamedTuple

from psrt.config import MAX_MEMBERS
from psrt.errors import SetupError
from psrt.log import listing
from psrt.protocol.messages import Register
from psrt.transport.addresses import host_port

_MAX_LOCAL_SIZE = 1024


class Arrival(NamedTuple):
    peer: bytes
    identity: Register


def describe(member: Register, rank: int | None = None) -> str:
    place = f"on {member.hostname}, pid {member.pid}"
    if member.role == "server":
        who = "a server" if rank is None else f"server {rank}"
        return f"{who} ({host_port(member.address, member.port)} {place})"
    if rank is None:
        return f"worker {member.machine} ({member.address} {place})"
    return f"rank {rank} (worker {member.machine} {place})"


def add_local_rank(siblings: dict[int, Arrival], peer: bytes, member: Register) -> None:
    """Raises SetupError, and changes nothing, if the member does not fit its machine."""
    if not 0 <= member.local_rank < member.local_size <= _MAX_LOCAL_SIZE:
        raise SetupError(f"{describe(member)} has a local rank out of range")
    if siblings:
        _, other = siblings.get(member.local_rank) or next(iter(siblings.values()))
        both = f"{describe(other)} and {describe(member)}"
        if member.local_rank in siblings or other.address != member.address:
            local = f" and BYTEPS_LOCAL_RANK={member.local_rank}" if member.local_size > 1 else ""
            local = local if other.address == member.address else ""
            raise SetupError(f"{both} both claim DMLC_WORKER_ID={member.machine}{local}")
        if other.local_size != member.local_size:
            raise SetupError(f"{both} disagree on BYTEPS_LOCAL_SIZE: {other.local_size}, {member.local_size}")
    siblings[member.local_rank] = Arrival(peer, member)


class Registrations:
    def __init__(self, machines: int, servers: int, running_servers: int = 0) -> None:
        if not (0 <= machines <= MAX_MEMBERS and 0 <= servers <= MAX_MEMBERS):
            raise SetupError(f"a job cannot have {machines} workers and {servers} servers")
        self._machine_count, self._server_count = machines, servers
        self._servers_awaited = max(0, servers - running_servers)
        self._machines: dict[int, dict[int, Arrival]] = {}
        self._servers: list[Arrival] = []
        self.expected = machines + self._servers_awaited  # grows as machines tell their sizes
        self.arrived = 0

    def add(self, peer: bytes, member: Register) -> None:
        """Raises SetupError, and changes nothing, if the member does not fit the job."""
        for variable, theirs, ours in (
            ("DMLC_NUM_WORKER", member.machines, self._machine_count),
            ("DMLC_NUM_SERVER", member.servers, self._server_count),
        ):
            if theirs != ours:
                raise SetupError(f"{describe(member)} has {variable}={theirs}, but the scheduler has {ours}")
        if member.role == "server":
            self._add_server(peer, member)
        else:
            self._add_worker(peer, member)
        self.arrived += 1

    def _add_server(self, peer: bytes, member: Register) -> None:
        if len(self._servers) == self._servers_awaited:
            raise SetupError(f"{describe(member)} is one more than DMLC_NUM_SERVER={self._server_count}")
        self._servers.append(Arrival(peer, member))

    def _add_worker(self, peer: bytes, member: Register) -> None:
        if not 0 <= member.machine < self._machine_count:
            raise SetupError(f"{describe(member)} has a worker id out of range")
        siblings = self._machines.get(member.machine, {})
        add_local_rank(siblings, peer, member)
        self.expected += member.local_size - 1 if len(siblings) == 1 else 0
        self._machines[member.machine] = siblings

    def missing(self) -> str:
        absent = set(range(self._machine_count)) - set(self._machines)
        parts = [f"{listing('worker', absent)} (DMLC_WORKER_ID)"] if absent else []
        for machine, siblings in sorted(self._machines.items()):
            local_size = next(iter(siblings.values()))[1].local_size
            if local_ranks := set(range(local_size)) - set(siblings):
                parts.append(f"{listing('local rank', local_ranks)} of worker {machine}")
        if (count := self._servers_awaited - len(self._servers)) > 0:
            parts.append(f"{count} of {self._server_count} servers (DMLC_NUM_SERVER)")
        return "; ".join(parts)

    def machines(self) -> list[list[Arrival]]:
        return [[ranks[index] for index in sorted(ranks)] for _, ranks in sorted(self._machines.items())]

    def servers(self) -> list[Arrival]:
        """By address, so that placement does not depend on the order of arrival."""
        return sorted(self._servers, key=lambda arrival: (arrival.identity.address, arrival.identity.port))
