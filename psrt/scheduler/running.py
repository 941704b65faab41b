"""A job that has started: barriers, deaths, arrivals and departures. An error that is raised here ends the job."""

from collections import Counter
from collections.abc import Iterable

from psrt.consensus.actions import Action, Send, Warn
from psrt.errors import OUTAGE_HINT, PeerLostError, ProtocolError, PsrtError, SetupError
from psrt.protocol import wire
from psrt.protocol.messages import (
    Abort,
    Barrier,
    Demands,
    Dropped,
    Goodbye,
    Join,
    Leave,
    Message,
    Notice,
    Patience,
    Ready,
    Register,
    Release,
    Rostered,
    SendCount,
    SenderLeft,
    StateRequest,
    StoreRequest,
    Unreachable,
    Waiting,
    Waitlisted,
    WatchSends,
    is_counted,
)
from psrt.protocol.pace_messages import PaceRequest
from psrt.scheduler.joining import Joining
from psrt.scheduler.lateness import Lateness
from psrt.scheduler.members import Member, Members
from psrt.scheduler.registration import describe
from psrt.scheduler.releases import Releases
from psrt.scheduler.store import Store
from psrt.scheduler.waitlist import Waitlist
from psrt.sync.quorums import Quorums

_MTU = "; the path passes small packets and drops large ones, so check the MTU of each link and tunnel on it"


class RunningJob:
    def __init__(self, members: Members, min_workers: int) -> None:
        self.members, self.waitlist, self._min_workers = members, Waitlist(), min_workers
        self._store, self._patience = Store(), Patience(0.0)
        self._next_servers: dict[bytes, Register] = {}
        self._begin_generation()

    def _begin_generation(self) -> None:
        self.live = set(range(len(self.members.workers)))  # the ranks of the machines that are not absent
        self._lateness, self._joining = Lateness(self.live), Joining(self.live)
        self._quorums, self._releases = Quorums(self.live), Releases(self.live)
        self._send_watchers: set[int] = set()
        self._at_barrier: dict[int, Barrier] = {}
        self._finished: set[int] = set()
        self._suspended: set[int] = set()
        self._staying = Counter(member.machine for member in self.members.workers)  # by machine
        self._held_back: dict[int, Member] = {}

    @property
    def newcomers(self) -> dict[bytes, Register]:
        return self.waitlist.identities | self._next_servers

    @property
    def over(self) -> bool:
        return len(self._finished) >= len(self.live) > 0 and self.live <= self._finished

    @property
    def will_resume(self) -> bool:
        """Some rank has suspended, and the others have not gone on without it."""
        return not self._suspended.isdisjoint(self.live)

    def receive(self, peer: bytes, message: Message, now: float) -> list[Action]:
        member = self.members.by_peer.get(peer)
        if member is None:
            if isinstance(message, StoreRequest):  # a newcomer's ranks meet there
                return [Send(*answer) for answer in self._store.handle(peer, message)]
            if isinstance(message, Ready) and peer in self.waitlist.identities:
                self.waitlist.mark_ready(peer, message.servers)
            return self.lose(peer) if is_counted(message) and not isinstance(message, Ready) else []
        if isinstance(message, Abort):
            error = wire.error_from(message)
            if member.machine < 0 and isinstance(error, PeerLostError):
                return self._remove_server(member, error)
            if member.machine < 0 or not isinstance(error, PeerLostError | SetupError):
                raise error
            return self._remove_machine(member, error)
        if member.machine < 0:
            if isinstance(message, Rostered):
                return self.members.confirm(member, message.epoch) + self._admit_servers()
        elif (actions := self._from_worker(member, message, now)) is not None:
            return actions
        raise ProtocolError(f"{member} sent an unexpected {type(message).__name__} message")

    def _from_worker(self, member: Member, message: Message, now: float) -> list[Action] | None:
        if isinstance(message, Barrier):
            return self._arrive(member, message)
        if isinstance(message, Waiting):
            if awaited := self.awaited_leaver(member.peer, message):
                return self._remove_machine(self.members.workers[awaited[0]], PeerLostError(awaited[1]))
            warning = self._lateness.report(member.rank, message.stalls, now)
            return [Send(member.peer, Notice(warning))] if warning else []
        if isinstance(message, Patience):
            before, self._patience = self._patience, max(self._patience, message)
            return [Send(peer, message) for peer in self.members.by_peer if self._patience != before]
        if isinstance(message, Leave):
            self._lateness.leave(member.rank, str(member), message)
            self._suspended.update([member.rank] if message.resumes else [])
            return self.to_ranks(self._quorums.leave(member.rank))
        if isinstance(message, PaceRequest):
            return self.to_ranks(self._quorums.handle(member.rank, message))
        if isinstance(message, Goodbye):
            if message.epoch != self.members.epoch:
                return []
            left = self.to_ranks((rank, SenderLeft(member.rank)) for rank in self._send_watchers - self._finished)
            return left + self._dismiss(member, message.lingers)
        if isinstance(message, StoreRequest):
            return [Send(*answer) for answer in self._store.handle(member.peer, message)]
        if isinstance(message, Ready):  # again, since the servers changed just before it was admitted
            return []
        if isinstance(message, Join):
            return self.to_ranks(self._joining.join(member.rank))
        if isinstance(message, Demands):
            return self.to_ranks(self._joining.demand(message))
        if isinstance(message, StateRequest):
            return self.to_ranks([(message.holder, message)])
        if isinstance(message, Release):
            return self._drop_state(message) if self._releases.completes(member.rank, message) else []
        if isinstance(message, WatchSends):
            self._send_watchers.add(member.rank)
            if message.sender in self._finished or message.sender not in self.live:
                return [Send(member.peer, SenderLeft(message.sender))]
            return self.to_ranks([(message.sender, message)])
        if isinstance(message, SendCount):
            return self.to_ranks([(message.receiver, message)])
        if isinstance(message, Dropped):
            return [Warn(f"{member} has reconnected to server {message.server}"), *self.members.new_epoch()]
        return self._cut_off(member, message) if isinstance(message, Unreachable) else None

    def awaited_leaver(self, peer: bytes, waiting: Waiting) -> tuple[int, str] | None:
        member = self.members.by_peer.get(peer)
        return self._lateness.awaited_leaver(member.rank, waiting.stalls) if member and member.machine >= 0 else None

    def to_ranks(self, messages: Iterable[tuple[int, Message]]) -> list[Action]:
        return [Send(self.members.workers[rank].peer, message) for rank, message in messages if rank in self.live]

    def _drop_state(self, release: Release) -> list[Action]:
        holders = (*self.members.connected_workers(), *self.members.servers)
        return [Send(holder.peer, release) for holder in holders]

    def _announce(self, text: str) -> list[Action]:
        """Starts an epoch, and has every machine log why."""
        speakers = [member for member in self.members.connected_workers() if member.identity.local_rank == 0]
        return [Warn(text), *(Send(member.peer, Notice(text)) for member in speakers), *self.members.new_epoch()]

    def lose(self, peer: bytes) -> list[Action]:
        if self._next_servers.pop(peer, None):
            return []
        if peer in self.waitlist.identities:
            identity = self.waitlist.identities[peer]
            return self._turn_away(identity.machine, PeerLostError(f"{describe(identity)} left before it was admitted"))
        member = self.members.by_peer[peer]
        ends_job = member.machine >= 0 and not self._min_workers
        error = PeerLostError(f"{member} died or became unreachable{OUTAGE_HINT * ends_job}")
        return self._remove_server(member, error) if member.machine < 0 else self._remove_machine(member, error)

    def _remove_server(self, server: Member, cause: PeerLostError) -> list[Action]:
        if len(self.members.servers) == 1:
            raise cause
        self.members.remove_server(server)
        moved = f"{cause}; its chunks move to the other {len(self.members.servers)}, without any residuals that it held"
        return [Send(server.peer, wire.abort_for(cause)), *self._announce(moved), *self._tell_newcomers()]

    def _cut_off(self, worker: Member, report: Unreachable) -> list[Action]:
        """A worker that can reach no server is itself the one that is cut off."""
        servers = [server for server in self.members.servers if server.number in report.servers]
        hint = _MTU * report.drops_large_packets
        if len(servers) == len(self.members.servers):
            cause = PeerLostError(f"{worker} cannot reach {', '.join(map(str, servers))}{hint or OUTAGE_HINT}")
            return self._remove_machine(worker, cause)
        causes = [PeerLostError(f"{server} is out of the reach of {worker}{hint}") for server in servers]
        return [action for pair in zip(servers, causes, strict=True) for action in self._remove_server(*pair)]

    def _remove_machine(self, member: Member, cause: PsrtError) -> list[Action]:
        members = self.members
        if not self._min_workers:
            raise cause
        if (left := len(members.machines) - len(members.absent) - 1) < self._min_workers:
            raise type(cause)(f"{cause}; that leaves {left} workers, and PSRT_MIN_WORKERS is {self._min_workers}")
        members.absent.add(member.machine)
        actions: list[Action] = []
        for sibling in members.machines[member.machine]:
            self.live.remove(sibling.rank)
            self._at_barrier.pop(sibling.rank, None)
            if members.by_peer.pop(sibling.peer, None):
                actions.append(
                    Send(sibling.peer, Goodbye() if sibling.rank in self._finished else wire.abort_for(cause))
                )
        actions += self._announce(f"{cause}; the other {left} workers go on, without any residuals that it held")
        lost = [sibling.rank for sibling in members.machines[member.machine]]
        actions += self.to_ranks(self._quorums.lose(lost))
        return actions + self.to_ranks(self._joining.release()) + self._open_barrier()

    def add_server(self, peer: bytes, identity: Register) -> list[Action]:
        self._next_servers[peer] = identity
        return self._admit_servers()

    def _admit_servers(self) -> list[Action]:
        """One at a time, since residuals that are on their way to one server cannot move on to another."""
        if not (self._next_servers and self.members.is_settled):
            return []
        peer = next(iter(self._next_servers))
        server = self.members.add_server(peer, self._next_servers.pop(peer))
        actions = self._announce(f"{server} has joined; chunks move to it") + self._tell_newcomers()
        return actions + [Send(peer, self._patience)] * bool(self._patience.seconds)

    def _tell_newcomers(self) -> list[Action]:
        return [self._waitlisted(*arrival) for arrival in self.waitlist.identities.items()]

    def _waitlisted(self, peer: bytes, identity: Register) -> Send:
        size = len(self.members.workers)
        return Send(peer, Waitlisted(size + identity.local_rank, size + identity.local_size, self.members.endpoints()))

    def add_worker(self, peer: bytes, identity: Register, now: float) -> list[Action]:
        """Raises SetupError, which is no reason to end the job."""
        if not self._min_workers:
            raise SetupError(
                f"{describe(identity)} came after the start, and only a job with PSRT_MIN_WORKERS admits workers"
            )
        self.waitlist.add(peer, identity, now)
        return [self._waitlisted(peer, identity)]

    def _ready_newcomers(self) -> list[int]:
        return self.waitlist.ready(self.holders(), {server.number for server in self.members.servers})

    def holders(self) -> dict[int, str]:
        """Of the worker ids that are in use."""
        present = (
            ranks[0] for machine, ranks in enumerate(self.members.machines) if machine not in self.members.absent
        )
        return {member.identity.machine: str(member) for member in present}

    def tick(self, now: float) -> list[Action]:
        if not self.waitlist.identities:
            return []
        duplicates = self.waitlist.duplicates(self.holders(), now)
        news = self.to_ranks(self._quorums.summon()) if self._ready_newcomers() else []
        return news + [action for duplicate in duplicates for action in self._turn_away(*duplicate)]

    def _turn_away(self, worker_id: int, error: PsrtError) -> list[Action]:
        return [Warn(str(error)), *(Send(peer, wire.abort_for(error)) for peer, _ in self.waitlist.remove(worker_id))]

    def _arrive(self, member: Member, barrier: Barrier) -> list[Action]:
        rank, other = next(iter(self._at_barrier.items()), (member.rank, barrier))
        if other.round != barrier.round:
            raise ProtocolError(f"rank {member.rank} entered a barrier before the last one had opened")
        if other.regroups != barrier.regroups:
            syncs, waits = (member.rank, rank) if barrier.regroups else (rank, member.rank)
            raise ProtocolError(f"rank {syncs} called sync() where rank {waits} called barrier()")
        self._at_barrier[member.rank] = barrier
        return self._open_barrier()

    def _open_barrier(self) -> list[Action]:
        if len(self._at_barrier) < len(self.live):
            return []
        arrived, self._at_barrier = self._at_barrier, {}
        barrier = arrived[min(arrived)]
        ready = self._ready_newcomers() if barrier.regroups and self.waitlist.identities else []
        leaving = {self.members.workers[rank].machine for rank, its_barrier in arrived.items() if its_barrier.leaves}
        farewells, news = self._let_go(leaving, len(ready)) if leaving else ([], "")
        if self.over:
            return farewells
        newcomers = list(map(self.waitlist.remove, ready))
        if not (barrier.regroups and (newcomers or self.members.absent)):
            return self.to_ranks((rank, barrier) for rank in sorted(self.live))
        # The new generation's roster opens the barrier.
        self.members.regroup(newcomers)
        self._begin_generation()
        joined = "".join(f"{describe(arrivals[0].identity)} has joined; " for arrivals in newcomers)
        return farewells + self._announce(f"{news}{joined}the job now has {len(self.live)} ranks, numbered afresh")

    def _let_go(self, machines: set[int], arriving: int) -> tuple[list[Action], str]:
        """At a step boundary, so they have nothing under way."""
        members = self.members
        leaving = [member for machine in sorted(machines) for member in members.machines[machine]]
        news = "".join(f"{member} was told to leave; " for member in leaving if not member.identity.local_rank)
        staying = len(members.machines) - len(members.absent) - len(machines)
        if not staying:
            self._finished |= self.live
            return [], news
        if staying + arriving < self._min_workers:
            raise PeerLostError(f"{news}that leaves {staying} workers, and PSRT_MIN_WORKERS is {self._min_workers}")
        members.absent |= machines
        return self.release(leaving), news

    def _dismiss(self, member: Member, lingers: bool) -> list[Action]:
        if member.rank in self._finished:
            return []
        self._finished.add(member.rank)
        if lingers:
            return []
        self._staying[member.machine] -= 1
        leaving = [member]
        # Local rank 0 orders its machine's reductions, so it goes last.
        if member.identity.local_rank == 0:
            self._held_back[member.machine] = leaving.pop()
        if not self._staying[member.machine]:
            leaving.append(self._held_back.pop(member.machine))
        return self.release(leaving)

    def release(self, leaving: list[Member]) -> list[Action]:
        for member in leaving:
            del self.members.by_peer[member.peer]
        return [Send(member.peer, Goodbye()) for member in leaving]
