"""Who has registered, who is missing, and the ranks once nobody is."""

from psrt.errors import SetupError
from psrt.log import listing
from psrt.net.addresses import host_port
from psrt.net.messages import Endpoint, Register, Roster
from psrt.net.topology import Topology

_MAX_LOCAL_SIZE = 1024


def describe(member: Register, rank: int | None = None) -> str:
    place = f"on {member.hostname}, pid {member.pid}"
    if member.role == "server":
        who = "a server" if rank is None else f"server {rank}"
        return f"{who} ({host_port(member.address, member.port)} {place})"
    if rank is None:
        return f"worker {member.machine} ({member.address} {place})"
    return f"rank {rank} (worker {member.machine} {place})"


class Registrations:
    def __init__(self, machines: int, servers: int) -> None:
        self._machine_count, self._server_count = machines, servers
        self._machines: dict[int, dict[int, tuple[bytes, Register]]] = {}
        self._servers: list[tuple[bytes, Register]] = []
        self.expected = machines + servers  # grows as machines tell their sizes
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
        if len(self._servers) == self._server_count:
            raise SetupError(f"{describe(member)} is one more than DMLC_NUM_SERVER={self._server_count}")
        self._servers.append((peer, member))

    def _add_worker(self, peer: bytes, member: Register) -> None:
        if not (
            0 <= member.machine < self._machine_count and 0 <= member.local_rank < member.local_size <= _MAX_LOCAL_SIZE
        ):
            raise SetupError(f"{describe(member)} has a worker id or local rank out of range")
        siblings = self._machines.get(member.machine, {})
        if siblings:
            _, other = siblings.get(member.local_rank) or next(iter(siblings.values()))
            both = f"{describe(other)} and {describe(member)}"
            if member.local_rank in siblings or other.address != member.address:
                local = f" and BYTEPS_LOCAL_RANK={member.local_rank}" if member.local_size > 1 else ""
                local = local if other.address == member.address else ""
                raise SetupError(f"{both} both claim DMLC_WORKER_ID={member.machine}{local}")
            if other.local_size != member.local_size:
                raise SetupError(f"{both} disagree on BYTEPS_LOCAL_SIZE: {other.local_size}, {member.local_size}")
        else:
            self.expected += member.local_size - 1
        self._machines.setdefault(member.machine, siblings)[member.local_rank] = peer, member

    def missing(self) -> str:
        absent = set(range(self._machine_count)) - set(self._machines)
        parts = [f"{listing('worker', absent)} (DMLC_WORKER_ID)"] if absent else []
        for machine, siblings in sorted(self._machines.items()):
            local_size = next(iter(siblings.values()))[1].local_size
            if local_ranks := set(range(local_size)) - set(siblings):
                parts.append(f"{listing('local rank', local_ranks)} of worker {machine}")
        if (count := self._server_count - len(self._servers)) > 0:
            parts.append(f"{count} of {self._server_count} servers (DMLC_NUM_SERVER)")
        return "; ".join(parts)

    def rosters(self, job: str, epoch: int) -> dict[bytes, Roster]:
        """For a complete job. Servers rank by address, so that placement does not depend on arrival."""
        machines = [[ranks[index] for index in sorted(ranks)] for _, ranks in sorted(self._machines.items())]
        servers = sorted(self._servers, key=lambda entry: (entry[1].address, entry[1].port))
        shared = Roster(
            job,
            epoch,
            rank=0,
            local_sizes=tuple(map(len, machines)),
            machine_addresses=tuple(ranks[0][1].address for ranks in machines),
            servers=tuple(Endpoint(member.address, member.port) for _, member in servers),
            staging=(),
        )
        rosters = {peer: shared._replace(rank=rank) for rank, (peer, _) in enumerate(servers)}
        for first_rank, ranks in zip(Topology(shared.local_sizes).first_rank, machines, strict=False):
            staging = tuple(member.staging for _, member in ranks if member.staging)
            for peer, member in ranks:
                rosters[peer] = shared._replace(rank=first_rank + member.local_rank, staging=staging)
        return rosters
