"""The simulated job, with the real leader, followers and candidates between its members and the scheduler's state."""

import weakref
from collections import deque
from dataclasses import dataclass

from simulation import Deadlock, Server, Simulation

from psrt import PeerLostError
from psrt.consensus.actions import Exit, MessageEvent, PeerLostEvent, Send, TickEvent
from psrt.consensus.candidate import Candidate
from psrt.consensus.clocks import Clocks
from psrt.consensus.follower import Dial, Follower
from psrt.consensus.leader import Leader
from psrt.consensus.replica import Replica, StandbyCopy
from psrt.protocol import wire
from psrt.protocol.messages import Abort, Goodbye, Roster, StoreAnswer
from psrt.protocol.succession import Dismissed, Location, Succeeded
from psrt.scheduler.root import Root
from psrt.scheduler.state import SchedulerState

CLOCKS, TICK, ROOT_PORT = Clocks(1.0, 5.0), 0.5, -1


class FirstScheduler:
    port = ROOT_PORT

    def __init__(self, state, now):
        self.alive, self.error, self.links = True, None, {}
        self.machine = Root(Leader(Replica(state, now), now), CLOCKS)


@dataclass(eq=False)
class Link:
    """Messages wait while it is cut, since each end would send them again."""

    member: object
    service: object
    member_silence: float = 0.0
    service_silence: float = 0.0
    is_accepted: bool = False


class Succession(Simulation):
    """`sides` has the part of the network that a process is in, and `frozen` those that do nothing for now."""

    def __init__(self, *arguments, **options):
        self.first, self.sides, self.frozen, self.clock = None, {}, set(), 0.0
        self.parked, self.rosters, self.founders, self.leaders, self.asked = [], {}, {}, {}, {}
        super().__init__(*arguments, **options)

    def reaches(self, one, other):
        return self.sides.get(one) == self.sides.get(other) and one not in self.frozen and other not in self.frozen

    def is_up(self, link):
        return link.member.alive and link.service.alive and self.reaches(link.member, link.service)

    # Members

    def register(self, member, identity):
        self.first = self.first or FirstScheduler(self.scheduler, self.clock)
        copy = StandbyCopy() if isinstance(member, Server) else None
        member.follower, member.error, member.has_finished = Follower(member.peer, CLOCKS.vote, copy), None, False
        member.link, member.links = None, {}
        if copy:
            member.succession = Candidate(member.port, "", member.follower, copy, CLOCKS)
        self.dial(member, ROOT_PORT)
        super().register(member, identity)

    def dial(self, member, port):
        if old := member.link:
            self.in_order.pop((old, "down"), None)
            self.lose_tail((old, "up"))
        member.link = Link(member, self.first if port == ROOT_PORT else self.servers[port])
        if isinstance(member, Server):
            member.succession.scheduler = Location("spare", port)

    def lose_tail(self, key):
        mail = self.in_order.get(key, deque())
        for _ in range(self.random.randint(0, len(mail)) if self.random else 0):
            mail.pop()

    def tell_scheduler(self, member, message):
        member.follower.say(message)
        self.flush_member(member)

    def flush_member(self, member):
        outgoing, member.follower.outgoing = member.follower.outgoing, []
        for item in outgoing:
            if isinstance(item, Dial):
                self.dial(member, item.port)
            else:
                self.post_in_order((member.link, "up"), None, self.at_service, (member.link, wire.pack(item)))

    def at_member(self, delivery):
        link, message = delivery[0], wire.unpack(delivery[1])
        member = link.member
        if not member.alive or member.link is not link:
            return
        if isinstance(message, Abort):
            return self.end(member, wire.error_from(message))
        if self.as_follower(member, member.follower.hear, message, self.clock):
            self.deliver(member, message)

    def as_follower(self, member, method, *arguments):
        try:
            return method(*arguments)
        except PeerLostError as error:
            self.end(member, error)
        finally:
            self.flush_member(member)

    def deliver(self, member, message):
        if isinstance(message, Goodbye):
            member.has_finished = True
            self.end(member, None)
        elif isinstance(message, StoreAnswer):
            request = self.asked.pop(member)
            request.done, request.value = True, int(message.value)
            member.advance()
        elif isinstance(message, Dismissed):
            member.succession.on_dismissal(message)
            self.flush_service(member)
        else:
            member.on_control(message)

    def end(self, member, error):
        if isinstance(member, Server) and member.succession.leader:
            member.succession.leader.resign("it has left")
            self.flush_service(member)
        member.alive, member.error = False, error

    def kill(self, processes):
        for process in processes:
            process.alive = False
            self.fired["scheduler death"] += bool(self.machine_of(process) and self.machine_of(process).leader)
            for link in process.links.values():
                self.lose_tail((link, "down"))

    # The first scheduler, and the servers that may succeed it

    def machine_of(self, service):
        return service.machine if isinstance(service, FirstScheduler) else getattr(service, "succession", None)

    def services(self):
        return [service for service in (self.first, *self.servers) if service.alive]

    def in_office(self):
        ruling = [service for service in self.services() if self.machine_of(service).leader]
        return max(ruling, key=lambda service: self.term_of(self.machine_of(service).leader), default=None)

    def term_of(self, leader):
        return leader._mandate.electorates.term

    def restart_first_scheduler(self):
        self.first = FirstScheduler(SchedulerState("another job", 99, 99, 300, self.clock), self.clock)

    def at_service(self, delivery):
        link, message = delivery[0], wire.unpack(delivery[1])
        service, peer = link.service, link.member.peer
        if not link.is_accepted:
            link.is_accepted, service.links[peer] = True, link
        if service.alive and service.links.get(peer) is link:
            self.machine_of(service).handle(MessageEvent(peer, message), self.clock)
            self.flush_service(service)

    def flush_service(self, service):
        machine = self.machine_of(service)
        before = machine.leader
        actions = machine.flush(self.clock)
        if leader := machine.leader or before:
            self.check_office(leader, actions)
        for action in actions:
            if isinstance(action, Send) and (link := service.links.get(action.peer)):
                self.post_in_order((link, "down"), None, self.at_member, (link, wire.pack(action.message)))
            elif isinstance(action, Exit) and service is self.first:
                service.alive, service.error = False, action.error
        if isinstance(service, Server):
            self.flush_member(service)

    def check_office(self, leader, actions):
        """No term has two schedulers, and no epoch is begun by two, or in two versions."""
        term = self.term_of(leader)
        if leader.replica.state.members.job == "job":
            self.fired["takeover"] += term not in self.leaders and term > 0
            assert self.leaders.setdefault(term, weakref.ref(leader))() is leader, f"term {term} has two schedulers"
        for action in actions:
            if isinstance(action, Send) and isinstance(roster := action.message, Roster):
                shared = roster._replace(rank=0, staging=(), members=len(roster.members))
                assert self.rosters.setdefault(roster.epoch, shared) == shared, f"epoch {roster.epoch} has two versions"
                self.founders.setdefault(roster.epoch, term)
                assert self.founders[roster.epoch] >= self.founders.get(roster.epoch - 1, 0), "a deposed one rules"

    # Time

    def tick(self):
        self.clock += TICK
        for member in (*self.servers, *self.workers):
            if member.alive and member not in self.frozen:
                self.watch_scheduler(member)
        for service in self.services():
            if service not in self.frozen:
                self.watch_members(service)

    def watch_scheduler(self, member):
        link, follower = member.link, member.follower
        link.member_silence = 0.0 if self.is_up(link) else link.member_silence + TICK
        is_disowned = link.is_accepted and link.service.links.get(member.peer) is not link and self.is_up(link)
        if is_disowned or (not follower.candidate and link.member_silence >= CLOCKS.silence):
            self.as_follower(member, follower.lose, "the scheduler died", self.clock)
        else:
            self.as_follower(member, follower.tick, self.clock)

    def watch_members(self, service):
        machine = self.machine_of(service)
        for peer, link in list(service.links.items()):
            link.service_silence = 0.0 if self.is_up(link) and link.member.link is link else link.service_silence + TICK
            if link.service_silence >= CLOCKS.death:
                del service.links[peer]
                machine.handle(PeerLostEvent(peer), self.clock)
        machine.handle(TickEvent(), self.clock)
        self.flush_service(service)
        if machine.leader and service is not self.first and self.first.alive and self.reaches(service, self.first):
            self.first.machine.handle(MessageEvent(b"herald", Succeeded("job", "spare", service.port)), self.clock)
            self.flush_service(self.first)

    def false_alarm(self, member):
        """As if a clock had run out early, at either end."""
        link = member.link
        if self.random.random() < 0.5:
            self.as_follower(member, member.follower.lose, "a false alarm", self.clock, self.random.random() < 0.2)
        elif link.service.alive and link.service.links.pop(member.peer, None):
            self.machine_of(link.service).handle(PeerLostEvent(member.peer), self.clock)
            self.flush_service(link.service)

    # The network

    def deliver_one(self):
        self.parked += [frame for frame in self.in_transit if not self.reaches(frame.sender, frame.receiver)]
        self.in_transit = [frame for frame in self.in_transit if self.reaches(frame.sender, frame.receiver)]
        if self.in_transit:
            super().deliver_one()

    def heal(self):
        self.sides, self.frozen, self.in_transit, self.parked = {}, set(), self.in_transit + self.parked, []

    def possible_moves(self):
        waiting = {key: mail for key, mail in self.in_order.items() if mail}
        self.in_order = {
            key: mail
            for key, mail in waiting.items()
            if not isinstance(key[0], Link) or self.reaches(key[0].member, key[0].service)
        }
        moves, self.in_order = super().possible_moves(), waiting
        return moves

    def on_quiet(self):
        self.quiet_ticks += 1
        if self.quiet_ticks > 400:
            raise Deadlock(f"ranks {[worker.rank for worker in self.living()]} are stuck")
        if self.quiet_ticks < 4 or self.quiet_ticks % 8 == 0:
            for worker in self.living():
                worker.confirm()
        if self.quiet_ticks > 1:
            self.tick()

    def run(self, scripts, before_move=lambda: None):
        self.scripts = dict(zip(self.workers, scripts, strict=True))
        try:
            while any(worker.alive for worker in self.workers):
                before_move()
                self.move()
        finally:
            self.scripts, self.in_order = {}, {}
