"""A whole job's real cores and codecs in one thread, on a network that delays, reorders, repeats and loses."""

import itertools
import random
import weakref
from collections import Counter, deque
from concurrent.futures import Executor
from dataclasses import dataclass

import numpy as np
from data_frames import Kind, epoch_of, kind_of, payload_lengths_in

from psrt import _native
from psrt.consensus.actions import Exit, MessageEvent, PeerLostEvent, Send
from psrt.protocol.messages import Abort, Barrier, Dropped, Goodbye, Ready, Register, Roster, Rostered, Waitlisted
from psrt.protocol.topology import Topology
from psrt.scheduler.state import SchedulerState
from psrt.server import moving_residuals
from psrt.server.service import plugin_layout
from psrt.worker.core import Core
from psrt.worker.operation import Operation
from psrt.worker.registry import BARRIER
from psrt.worker.stats import Meter


class Deadlock(AssertionError):
    pass


class Inline(Executor):
    def submit(self, function, *arguments):
        function(*arguments)


@dataclass(eq=False)
class Frame:
    sender: object
    receiver: object
    header: bytes
    payload: bytes
    generation: int
    number: int
    from_held: bool = False  # a result that the server got from another worker
    deliveries: int = 0


class Server:
    def __init__(self, job, weight, port):
        self.job, self.weight, self.port, self.peer = job, weight, port, b"server %d" % port
        self.native, self.roster, self.alive, self.folding = _native.ServerCore(job.grant_bytes), None, True, []
        self.rank_of, self.workers, self.is_new = {}, {}, job.moves > 0
        self.arriving = []

    def on_control(self, message):
        if isinstance(message, Roster):
            while self.folding:
                self.finish_fold(0)
            old, self.roster = self.roster, message
            self.rank_of = {member: rank for rank, member in enumerate(message.members) if member >= 0}
            self.native.begin_epoch(message.local_sizes, message.absent, message.epoch, [*self.rank_of.values()])
            if old and old.servers != message.servers:
                self.move_residuals(old)
            self.take_residuals()
            self.advance()
            self.job.tell_scheduler(self, Rostered(message.epoch))

    def move_residuals(self, old):
        roster, places = self.roster, []
        for each in (old, roster):
            places += self.job.shares_in(each), [server.port for server in each.servers].index(self.port)
        for index, pieces in moving_residuals.departures(self.native, *places).items():
            receiver = self.job.servers[roster.servers[index].port]
            receiver.arriving += moving_residuals.take(self.native, pieces, roster.job, roster.epoch)
            receiver.take_residuals()

    def take_residuals(self):
        while self.arriving and self.roster and self.arriving[0][0].epoch <= self.roster.epoch:
            moving_residuals.put(self.native, *self.arriving.pop(0))
            self.job.fired["moved residual"] += 1

    def on_data(self, frame):
        if (rank := self.rank_of.get(frame.sender.member)) is not None:
            self.workers[rank] = frame.sender
            self.native.on_frame(rank, memoryview(frame.header), memoryview(frame.payload))
            self.job.most_held = max(self.job.most_held, self.native.held_bytes(rank))
            self.advance(recovering=kind_of(frame.header) in (Kind.held, Kind.needs))

    def finish_fold(self, index):
        """The thread pool finishes them in any order."""
        reply = self.folding.pop(index)
        reply.run(plugin_layout)
        self.native.fold_done(reply)
        self.job.fired["new server"] += self.is_new
        self.is_new = False
        self.advance()

    def advance(self, recovering=False):
        self.folding += self.native.take_folds()
        for rank, header, payload in self.native.drain():
            self.job.send(self, self.workers[rank], header, payload, recovering and bool(payload_lengths_in(header)))
        self.native.check()


class Worker:
    def __init__(self, job, number, machine, local_rank, siblings, staging):
        self.job, self.machine, self.siblings, self.peer = job, machine, siblings, b"worker %d" % number
        self.meter, self.servers, self.roster, self.alive = Meter(), [], None, True
        self.native = _native.WorkerCore(
            _native.StateStore(), self.meter.counters, local_rank, staging, *job.tuning(number), **job.worker_options
        )
        self.core = Core(self.native, self.meter, Inline())
        self.rank = self.member = self.boundary = None
        self.goodbye_epoch, self.leaving, self.regroups = -1, False, False

    def barrier(self):
        yield from (operation := Operation(BARRIER, None, None), [operation])

    def sync(self):
        """A step boundary, as the engine takes it. Returns whether the ranks have been numbered afresh."""
        generation, self.regroups = self.roster.generation, True
        yield from self.barrier()
        if renumbered := self.roster.generation != generation:
            yield from self.barrier()
        return renumbered

    def on_control(self, message):
        if isinstance(message, Abort | Goodbye):
            self.alive = False
        elif isinstance(message, Waitlisted):
            self.job.tell_scheduler(self, Ready(tuple(server.number for server in message.servers)))
        elif isinstance(message, Barrier):
            self.native.release(BARRIER.name)
            self.advance()
        elif isinstance(message, Roster):
            self.follow(message)
            self.advance()

    def follow(self, roster):
        renumbers = bool(self.roster) and roster.generation != self.roster.generation
        self.job.fired["new rank"] += renumbers and roster.rank != self.rank
        self.job.fired["newcomer"] += not self.roster and roster.generation > 0
        self.roster, self.rank, self.member = roster, roster.rank, roster.members[roster.rank]
        self.servers = [self.job.servers[endpoint.port] for endpoint in roster.servers]
        shares = self.job.shares_in(roster)
        machines = [endpoint.port for endpoint in roster.servers]  # each server is on the machine of its number
        epoch = _native.Epoch(roster.epoch, roster.local_sizes, roster.rank, shares, renumbers, machines)
        self.native.begin_epoch(epoch)
        if renumbers:
            self.native.release(BARRIER.name)
            self.job.fired["renumbering"] += 1
            self.job.release_stragglers()

    def on_data(self, frame):
        if frame.sender in self.servers:
            server, retained = self.servers.index(frame.sender), self.native.retained_bytes
            self.native.on_server_frame(server, memoryview(frame.header), memoryview(frame.payload), self.job.now)
            self.job.fired["held result"] += frame.from_held and self.native.retained_bytes > retained
            pushes = self.advance()
            self.job.fired["grant"] += kind_of(frame.header) == Kind.grant and pushes > 0

    def on_local(self, frame):
        self.native.on_local_frame(memoryview(frame))
        self.advance()

    def confirm(self):
        self.native.confirm()
        self.advance()

    def advance(self):
        """Returns how many frames went to servers."""
        job, native, sent, has_news = self.job, self.native, 0, True
        while has_news:
            for to_server, index, header, payload in native.drain(job.now):
                sent += to_server
                if to_server:
                    job.send(self, self.servers[index], header, payload)
                else:
                    sibling = job.workers[self.siblings[index]]
                    job.post_in_order((self.peer, index), sibling, sibling.on_local, bytes(header))
            has_news = native.has_news
            for _, round in self.core.dispatch()[0]:
                if self.regroups:
                    self.boundary, self.regroups = Barrier(round, regroups=True), False
                else:
                    job.tell_scheduler(self, Barrier(round))
        native.check()
        awaited = job.awaited.get(self)
        while awaited and awaited[-1].done:
            awaited.pop()
        if self.boundary and native.under_way == 1:
            job.tell_scheduler(self, self.boundary)
            self.boundary = None
        if self.leaving and self.goodbye_epoch < self.roster.epoch and not native.under_way and native.settled:
            self.goodbye_epoch = self.roster.epoch
            job.tell_scheduler(self, Goodbye(False, self.roster.epoch))
        return sent

    def awaits(self, server):
        stalls = self.native.stalls(1e18, 1.0, 0.0, 0.0, 1000) if self.alive and server in self.servers else ()
        return any(self.servers.index(server) in awaited for *_, awaited in stalls)


class Simulation:
    """A script is a generator that yields operations to submit, and lists of operations to wait for.

    `tuning` gives a worker's partition bytes and credit, with zeros for a window that adapts.
    `fired` counts faults and their remedies, but only those that came at a moment when they mattered.
    """

    seconds_per_move = 0.002

    def __init__(
        self, local_sizes, shares, tuning, seed=None, duplication=0.0, grant_bytes=1 << 22, min_workers=0, **options
    ):
        self.random = random.Random(seed) if seed is not None else None
        self.duplication, self.grant_bytes, self.topology = duplication, grant_bytes, Topology(local_sizes)
        self.tuning, self.worker_options = tuning, options
        self.scheduler = SchedulerState("job", len(local_sizes), len(shares), 300, 0, min_workers)
        self._identity = Register("server", len(local_sizes), len(shares), "host", 1, "spare", min_workers=min_workers)
        self.in_transit, self.stragglers, self.in_order, self.peers = [], [], {}, {}
        self.servers, self.workers, self.scripts, self.awaited = [], [], {}, {}
        self.fired, self.sent, self._latest, self._numbers = Counter(), Counter(), {}, itertools.count()
        self.most_held = self.moves = self.quiet_ticks = self.now = 0
        self.exit = None
        for share in shares:
            self.add_server(share)
        for size in local_sizes:
            self.add_machine(size)
        while mail := next(filter(None, self.in_order.values()), None):
            self.deliver_in_order(mail)

    def register(self, member, identity):
        self.peers[member.peer] = member
        self.tell_scheduler(member, identity)

    # Members refer to the job weakly, so that their descriptors close with it.

    def add_server(self, weight=1.0):
        self.servers.append(Server(weakref.proxy(self), weight, len(self.servers)))
        self.register(self.servers[-1], self._identity._replace(port=self.servers[-1].port))

    def add_machine(self, size, script=None):
        """A newcomer's `script(worker)` starts once it has been admitted."""
        machine = self.workers[-1].machine + 1 if self.workers else 0
        numbers = range(len(self.workers), len(self.workers) + size)
        staging = [np.empty(1 << 24, np.uint8).data for _ in range(size if size > 1 else 0)]
        for local_rank, number in enumerate(numbers):
            self.workers.append(worker := Worker(weakref.proxy(self), number, machine, local_rank, numbers, staging))
            place = {"machine": machine, "local_rank": local_rank, "local_size": size, "address": f"host {machine}"}
            self.register(worker, self._identity._replace(role="worker", **place))
            if script:
                self.scripts[worker] = itertools.chain(worker.barrier(), script(worker))

    def shares_in(self, roster):
        weights = [self.servers[endpoint.port].weight for endpoint in roster.servers]
        return [weight / sum(weights) if any(weights) else 1 / len(weights) for weight in weights]

    def is_awaited(self, server):
        return any(worker.awaits(server) for worker in self.workers)

    def kill(self, members):
        """What they have already sent may still arrive, before or after the scheduler notices."""
        self.fired["server death"] += any(isinstance(m, Server) and self.is_awaited(m) for m in members)
        self.fired["worker death"] += any(isinstance(m, Worker) and m.alive and m.native.under_way for m in members)
        for member in members:
            member.alive = False
            self.post_in_order(member.peer, None, self.schedule, PeerLostEvent(member.peer))

    def expel(self, server):
        """It was only frozen, and goes on with its old epoch."""
        self.fired["expulsion"] += self.is_awaited(server)
        self.peers.pop(server.peer, None)
        self.post_in_order(server.peer, None, self.schedule, PeerLostEvent(server.peer))

    def drop_connection(self, worker, server):
        """Any of the frames under way are lost."""
        lost = [f for f in self.in_transit if {f.sender, f.receiver} == {worker, server} and self.random.random() < 0.5]
        self.in_transit = [frame for frame in self.in_transit if frame not in lost]
        self.fired["lost frame"] += any(self.is_current(frame) and not frame.deliveries for frame in lost)
        self.tell_scheduler(worker, Dropped(server.port))

    def tell_scheduler(self, member, message):
        self.post_in_order(member.peer, None, self.schedule, MessageEvent(member.peer, message))

    def schedule(self, event):
        for action in self.scheduler.handle(event, 0):
            if isinstance(action, Send) and (member := self.peers.get(action.peer)):
                self.post_in_order(("to", action.peer), member, member.on_control, action.message)
            elif isinstance(action, Exit):
                self.exit = action

    def send(self, sender, receiver, header, payload, from_held=False):
        self.sent[kind := kind_of(header)] += 1
        self.quiet_ticks *= kind != Kind.result
        # Copied, since a payload may be a tensor's own memory.
        frame = bytes(header), bytes(payload), sender.roster.generation, next(self._numbers), from_held
        self.post(Frame(sender, receiver, *frame))

    def post(self, frame):
        self.in_transit.append(frame)

    def post_in_order(self, connection, receiver, function, argument):
        """Control messages, and those within a machine, keep their order and never repeat."""
        self.in_order.setdefault(connection, deque()).append((receiver, function, argument))

    def deliver_in_order(self, mail):
        receiver, function, argument = mail.popleft()
        if receiver is None or receiver.alive:
            function(argument)

    def is_current(self, frame):
        return frame.receiver.alive and epoch_of(frame.header) == frame.receiver.roster.epoch

    def release_stragglers(self):
        self.in_transit, self.stragglers = self.in_transit + self.stragglers, []

    def deliver_one(self):
        frame = self.in_transit.pop(self.random.randrange(len(self.in_transit)) if self.random else 0)
        if self.random and self.random.random() < self.duplication:
            # A straggler comes again whole rounds later.
            (self.stragglers if self.random.random() < 0.3 else self.in_transit).append(frame)
        if self.is_current(frame):
            latest = self._latest.get(connection := (frame.sender.peer, frame.receiver.peer), 0)
            self._latest[connection] = max(latest, frame.number)
            self.fired["duplicate" if frame.deliveries else "reorder"] += frame.deliveries > 0 or frame.number < latest
        frame.deliveries += 1
        if frame.receiver.alive:
            self.fired["old numbering"] += frame.generation < frame.receiver.roster.generation
            frame.receiver.on_data(frame)

    def resume(self, worker):
        request = next(self.scripts[worker], None)
        self.awaited[worker] = list(request) if isinstance(request, list) else []
        if request is None:
            del self.scripts[worker]
            worker.leaving = True
        elif not isinstance(request, list):
            worker.core.submit([request])
        worker.advance()

    def possible_moves(self):
        moves = [(self.resume, w) for w in self.scripts if w.alive and w.roster and not self.awaited.get(w)]
        moves += [(self.deliver_in_order, mail) for mail in self.in_order.values() if mail]
        moves += [
            (server.finish_fold, self.random.randrange(len(server.folding)) if self.random else 0)
            for server in self.servers
            if server.folding and server.alive
        ]
        return moves + [(self.deliver_one,)] * min(len(self.in_transit), 3)

    def living(self):
        return [worker for worker in self.workers if worker.alive and worker.roster]

    def on_quiet(self):
        self.quiet_ticks += 1
        if self.quiet_ticks > 100:
            raise Deadlock(f"ranks {[worker.rank for worker in self.living()]} are stuck")
        for worker in self.living():
            worker.confirm()

    def move(self):
        if self.random and (draw := self.random.random()) < 0.04:
            if draw < 0.03 and (living := self.living()):
                self.random.choice(living).confirm()
            elif self.stragglers:
                self.in_transit.append(self.stragglers.pop(self.random.randrange(len(self.stragglers))))
        if moves := self.possible_moves():
            function, *arguments = self.random.choice(moves) if self.random else moves[0]
            function(*arguments)
            self.moves += 1
        else:
            self.on_quiet()
        self.now += self.seconds_per_move

    def run(self, scripts, before_move=lambda: None):
        self.scripts = dict(zip(self.workers, scripts, strict=True))
        try:
            while not self.exit:
                before_move()
                self.move()
        finally:
            self.scripts, self.in_order = {}, {}
        if self.exit.error:
            raise self.exit.error
        epoch = max(worker.roster.epoch for worker in self.workers if worker.roster)
        members = [server for server in self.servers if server.alive and server.peer in self.peers and server.roster]
        assert all(server.native.idle for server in members if server.roster.epoch == epoch)
