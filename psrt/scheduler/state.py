"""The scheduler as a state machine: events and `now` in, actions out. It gathers a job, runs it, and ends it."""

from psrt.consensus.actions import Action, Event, Exit, MessageEvent, PeerLostEvent, Send, TickEvent, Warn
from psrt.errors import PeerLostError, ProtocolError, PsrtError, SetupError
from psrt.protocol import wire
from psrt.protocol.messages import Abort, Goodbye, Message, Missing, Register, Rostered, Waiting
from psrt.protocol.object_messages import CatalogRequest, Found, Holder
from psrt.protocol.progress import Progress, Status, StatusRequest
from psrt.scheduler.catalog import Catalog, Replies, ToServer
from psrt.scheduler.members import Members
from psrt.scheduler.registration import Arrival, Registrations, describe
from psrt.scheduler.running import RunningJob
from psrt.scheduler.status_table import StatusTable
from psrt.transport.control import FIRST_REMINDER_SECONDS, REMINDER_SECONDS, start_timeout

# After a failed start, roles that are still importing torch should hear the reason, not wait for a timeout.
REFUSAL_SECONDS = 15.0


class SchedulerState:
    def __init__(
        self,
        job: str,
        machines: int,
        servers: int,
        start_seconds: float,
        now: float,
        min_workers: int = 0,
        key: str = "",
    ) -> None:
        self._start_seconds, self._min_workers, self._machines = start_seconds, min_workers, machines
        self.members, self._status_table = Members(job, key), StatusTable(job, now)
        self._catalog, self._catalog_epoch = Catalog(), self.members.epoch
        self._registrations: Registrations | None = Registrations(machines, servers)
        self.running: RunningJob | None = None
        self._gathered: dict[bytes, Register] = {}  # for a job that has yet to start, or to resume
        self._refusal: PsrtError | None = None
        self._refused = 0
        self._over = False
        self._start_clock(now)

    def _start_clock(self, now: float) -> None:
        self._deadline, self._reminder = now + self._start_seconds, now + FIRST_REMINDER_SECONDS

    def knows(self, peer: bytes) -> bool:
        waitlisted = self.running is not None and peer in self.running.newcomers
        return peer in self.members.by_peer or peer in self._gathered or waitlisted

    @property
    def clients(self) -> set[bytes]:
        return self._catalog.clients

    @property
    def awaits_time(self) -> bool:
        """Whether a tick may change anything."""
        return not self.running or bool(self._gathered or self.running.waitlist.identities)

    def is_changed_by(self, peer: bytes, message: Message) -> bool:
        """Of the messages that are not counted. Reports only lead to warnings, or to the end of the job."""
        if isinstance(message, Waiting):
            return bool(self.running and self.running.awaited_leaver(peer, message))
        return isinstance(message, CatalogRequest)

    def _identities(self) -> dict[bytes, Register]:
        waitlisted = self.running.newcomers if self.running else {}
        return {
            **{peer: member.identity for peer, member in self.members.by_peer.items()},
            **self._gathered,
            **waitlisted,
        }

    def _missing(self) -> str:
        return self._registrations.missing() if self._registrations else "the suspended workers to resume"

    def status(self, now: float) -> Status:
        ranks = {peer: member.rank for peer, member in self.members.by_peer.items()}
        missing = "" if self.running else self._missing()
        return self._status_table.status(self._identities(), ranks, max(0, self.members.epoch), missing, now)

    def handle(self, event: Event, now: float) -> list[Action]:
        if self._over:
            return []
        if self._refusal:
            return self._keep_refusing(self._refusal, event, now)
        try:
            if isinstance(event, TickEvent):
                actions = self._tick(now) + [Send(peer, Found(0, ())) for peer in self._catalog.clients]
            elif isinstance(event, PeerLostEvent):
                actions = self._lose(event.peer)
            else:
                actions = self._receive(event.peer, event.message, now)
            actions += self._follow_epoch()
            return actions + self._finish(self.running, now) if self.running and self.running.over else actions
        except PsrtError as error:
            actions = [Send(peer, wire.abort_for(error)) for peer in self._identities()]
            if self.running or now >= self._deadline:
                return [*actions, *self._exit(error)]
            self._refusal, self._refused = error, len(self._gathered)
            self._deadline = min(self._deadline, now + REFUSAL_SECONDS)
            return [*actions, *self._keep_refusing(error, event, now)]

    def _follow_epoch(self) -> list[Action]:
        if self._catalog_epoch == self.members.epoch:
            return []
        self._catalog_epoch = self.members.epoch
        self._status_table.keep_only(self._identities())
        holders = [Holder(s.number, s.identity.address, s.identity.port) for s in self.members.servers]
        return self._from_catalog(self._catalog.on_servers(holders))

    def _from_catalog(self, replies: Replies) -> list[Action]:
        servers = {server.number: server.peer for server in self.members.servers}
        return [Send(servers[r.server], r.message) if isinstance(r, ToServer) else r for r in replies]

    def _exit(self, error: PsrtError | None) -> list[Action]:
        self._over = True
        return [Exit(error)]

    def _keep_refusing(self, error: PsrtError, event: Event, now: float) -> list[Action]:
        actions: list[Action] = []
        if isinstance(event, MessageEvent) and isinstance(event.message, Register):
            self._refused += 1
            actions.append(Send(event.peer, wire.abort_for(error)))
        if not self._registrations or self._refused >= self._registrations.expected or now >= self._deadline:
            actions += self._exit(error)
        return actions

    def _tick(self, now: float) -> list[Action]:
        if self.running:
            return self.running.tick(now) + self._waitlist_resumers(self.running, now)
        missing = self._missing()
        if now >= self._deadline:
            raise start_timeout(self._start_seconds, missing)
        actions: list[Action] = [Send(peer, Missing(missing)) for peer in self._gathered]
        if now >= self._reminder:
            self._reminder = now + REMINDER_SECONDS
            actions.append(Warn(f"waiting for {missing}"))
        return actions

    def _lose(self, peer: bytes) -> list[Action]:
        if not self.knows(peer):
            return self._from_catalog(self._catalog.lose_client(peer))
        if self.running and peer not in self._gathered:
            return self.running.lose(peer)
        raise PeerLostError(f"{describe(self._identities()[peer])} died or became unreachable")

    def _receive(self, peer: bytes, message: Message, now: float) -> list[Action]:
        if isinstance(message, StatusRequest):
            return [Send(peer, self.status(now))]
        if not self.knows(peer):
            if isinstance(message, Register):
                return self._register(peer, message, now)
            if isinstance(message, CatalogRequest):
                return self._from_catalog(self._catalog.handle(peer, message))
            refusal = ProtocolError(f"the sender of a {type(message).__name__} message is no member of this job")
            return [] if isinstance(message, Abort | Progress | Goodbye) else [Send(peer, wire.abort_for(refusal))]
        if isinstance(message, Progress):
            self._status_table.report(peer, message, now)
            return []
        if self.running and peer not in self._gathered:
            return self.running.receive(peer, message, now)
        if isinstance(message, Abort):
            raise wire.error_from(message)
        if isinstance(message, Rostered):
            return []
        raise ProtocolError(f"{describe(self._identities()[peer])} sent an unexpected {type(message).__name__} message")

    def _register(self, peer: bytes, identity: Register, now: float) -> list[Action]:
        if self.running:
            return self._register_late(self.running, peer, identity, now)
        self._check_policy(identity)
        # After a suspension, the first to arrive says how large the job will be.
        self._registrations = self._registrations or Registrations(
            identity.machines, identity.servers, len(self.members.servers)
        )
        self._registrations.add(peer, identity)
        self._gathered[peer] = identity
        if self._registrations.arrived < self._registrations.expected:
            return []
        for arrival in self._registrations.servers():
            self.members.add_server(*arrival)
        self.members.regroup(self._registrations.machines())
        self.running, self._machines = RunningJob(self.members, self._min_workers), identity.machines
        self._registrations, self._gathered = None, {}
        return self.members.new_epoch()

    def _check_policy(self, identity: Register) -> None:
        if identity.min_workers != self._min_workers:
            theirs, ours = identity.min_workers or "unset", self._min_workers or "unset"
            raise SetupError(f"{describe(identity)} has PSRT_MIN_WORKERS={theirs}, but the scheduler has {ours}")

    def _register_late(self, running: RunningJob, peer: bytes, identity: Register, now: float) -> list[Action]:
        try:
            self._check_policy(identity)
            if identity.role == "server":
                if identity.machines != self._machines and not (self._min_workers or running.will_resume):
                    raise SetupError(
                        f"{describe(identity)} has DMLC_NUM_WORKER={identity.machines}, so it is of another job"
                    )
                return running.add_server(peer, identity)
            # Either the others are about to suspend too, or they will go on without this machine.
            if running.will_resume and (
                not self._min_workers or (identity.resumes and identity.machine in running.holders())
            ):
                self._gathered[peer] = identity
                return []
            return running.add_worker(peer, identity, now)
        except SetupError as error:
            return [Send(peer, wire.abort_for(error)), Warn(f"refused a latecomer: {error}")]

    def _waitlist_resumers(self, running: RunningJob, now: float) -> list[Action]:
        holders = running.holders() if self._gathered and self._min_workers else None
        removed = [Arrival(*item) for item in self._gathered.items() if holders and item[1].machine not in holders]
        for peer, _ in removed:
            del self._gathered[peer]
        return [action for arrival in removed for action in self._register_late(running, *arrival, now)]

    def _finish(self, running: RunningJob, now: float) -> list[Action]:
        actions = running.release(self.members.connected_workers())
        too_late = wire.abort_for(SetupError("the job ended before it admitted this process"))
        actions += [Send(peer, too_late) for peer in running.newcomers]
        if not running.will_resume:
            actions += [Send(peer, too_late) for peer in self._gathered]
            return [*actions, *running.release(self.members.servers), *self._exit(None)]
        early, self.running, self._gathered = self._gathered, None, {}
        self._start_clock(now)
        return actions + [action for arrival in early.items() for action in self._register(*arrival, now)]
