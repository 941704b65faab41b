"""Worker machines that arrived after the start, and wait for a step boundary."""

from collections.abc import Collection
from dataclasses import dataclass, field

from psrt.errors import SetupError
from psrt.protocol.messages import Register
from psrt.scheduler.registration import Arrival, add_local_rank

# A restarted worker may arrive before its predecessor's death has been noticed.
_PREDECESSOR_SECONDS = 30.0


@dataclass
class _Machine:
    since: float
    ranks: dict[int, Arrival] = field(default_factory=dict)
    reached: dict[bytes, tuple[int, ...]] = field(default_factory=dict)  # the servers, by rank that is ready

    @property
    def arrivals(self) -> list[Arrival]:
        return [self.ranks[local_rank] for local_rank in sorted(self.ranks)]


class Waitlist:
    def __init__(self) -> None:
        self._machines: dict[int, _Machine] = {}
        self.identities: dict[bytes, Register] = {}

    def add(self, peer: bytes, identity: Register, now: float) -> None:
        """Raises SetupError, and changes nothing, if it does not fit its machine."""
        machine = self._machines.get(identity.machine) or _Machine(now)
        add_local_rank(machine.ranks, peer, identity)
        self._machines[identity.machine], self.identities[peer] = machine, identity

    def mark_ready(self, peer: bytes, servers: tuple[int, ...]) -> None:
        self._machines[self.identities[peer].machine].reached[peer] = servers

    def remove(self, worker_id: int) -> list[Arrival]:
        arrivals = self._machines.pop(worker_id).arrivals
        for peer, _ in arrivals:
            del self.identities[peer]
        return arrivals

    def ready(self, taken_ids: Collection[int], servers: set[int]) -> list[int]:
        return [
            worker_id
            for worker_id, machine in sorted(self._machines.items())
            if worker_id not in taken_ids
            and sum(map(servers.issubset, machine.reached.values())) == machine.arrivals[0].identity.local_size
        ]

    def duplicates(self, holders: dict[int, str], now: float) -> list[tuple[int, SetupError]]:
        """Worker ids whose holder has shown no sign of dying."""
        return [
            (
                worker_id,
                SetupError(f"{holders[worker_id]} has DMLC_WORKER_ID={worker_id} already: give a newcomer a free one"),
            )
            for worker_id, machine in self._machines.items()
            if worker_id in holders and now - machine.since > _PREDECESSOR_SECONDS
        ]
