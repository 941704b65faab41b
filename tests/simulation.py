"""A whole job's real state machines and codecs in one thread, on a network that delays, reorders, repeats and loses."""

import random
from collections import deque

from psrt.protocol import wire
from psrt.protocol.messages import Abort, Dropped, Goodbye, Grant, LocalReport, Register, Roster, Rostered
from psrt.protocol.topology import Topology
from psrt.scheduler.actions import Exit, MessageEvent, PeerLostEvent, Send
from psrt.scheduler.state import SchedulerState
from psrt.server.folding import run_folds
from psrt.server.state import Delivery, PushEvent, Reply, ServerState
from psrt.transport.bulk import Payload, new_buffer
from psrt.transport.shared_memory import OwnedRegion
from psrt.worker.courier import Courier
from psrt.worker.exchange import Exchange
from psrt.worker.local_order import LocalOrdering
from psrt.worker.pipeline import Pipeline
from psrt.worker.placement import Placement
from psrt.worker.staging import SharedMemoryReducer
from psrt.worker.stats import Stats
from psrt.worker.tuning import Tuner


class Deadlock(AssertionError):
    pass


class Link:
    def __init__(self, job, worker, server):
        self.job, self.worker, self.server = job, worker, server

    def reserve(self, length):
        return Payload(new_buffer(length))

    def send(self, message, payload=None):
        return self.job.post(self.server.on_data, self.worker, self.server, message, payload.data if payload else b"")


class Server:
    def __init__(self, job, weight, port):
        self.job, self.weight, self.port, self.peer = job, weight, port, b"server %d" % port
        self.state, self.roster, self.alive, self.folding = None, None, True, []

    def on_control(self, message):
        if isinstance(message, Roster):
            while self.folding:
                self.finish_fold(0)
            topology, moved = (
                Topology(message.local_sizes, message.absent),
                self.roster and self.roster.servers != message.servers,
            )
            self.roster, self.state = message, self.state or ServerState(topology, message.epoch, self.job.grant_bytes)
            self.state.begin_epoch(topology, message.epoch, [r for r, m in enumerate(message.members) if m >= 0], moved)
            self.job.tell_scheduler(self, Rostered(message.epoch))

    def on_data(self, worker, _, message, payload):
        if self.roster.members[worker.rank] < 0:
            return
        for action in self.state.handle(PushEvent(worker.rank, message, payload)):
            if isinstance(action, Reply):
                self.folding.append(action)
            elif isinstance(action, Delivery):
                self.deliver(action)
            else:
                self.send(action.rank, action.message, b"")
        self.job.most_held = max(self.job.most_held, *self.state.held_bytes)

    def finish_fold(self, index):
        """The thread pool finishes them in any order."""
        for delivery in run_folds(self.folding.pop(index)):
            self.deliver(delivery)

    def deliver(self, delivery):
        for rank, result in self.state.address(delivery):
            self.send(rank, result, delivery.payload)

    def send(self, rank, message, payload):
        self.job.post(self.job.workers[rank].on_data, self.job.workers[rank], self, message, payload)


class Worker:
    def __init__(self, job, rank, tuning, reducer):
        self.job, self.rank, self.peer, self.alive = job, rank, b"rank %d" % rank, True
        self.machine, self.stats, self.servers = job.topology.machine_of[rank], Stats(), []
        exchange = Exchange(Placement([1.0]), Tuner(1, *tuning), -1, self.machine)
        self.courier = Courier(exchange, [], self.machine, self.stats)
        self.pipeline = Pipeline(job.topology, self.machine, self.courier, reducer)
        self.epoch = self.goodbye_epoch = -1
        self.leaving = self.asked = False

    def on_control(self, message):
        if isinstance(message, Roster):
            self.epoch, self.servers = message.epoch, [self.job.servers[endpoint.port] for endpoint in message.servers]
            weights = [server.weight for server in self.servers]
            shares = (
                [weight / sum(weights) for weight in weights] if any(weights) else [1 / len(weights)] * len(weights)
            )
            links = [Link(self.job, self, server) for server in self.servers]
            self.courier.recover(Placement(shares), links, message.epoch, self.machine, afresh=False)
            self.advance()
        elif isinstance(message, Abort | Goodbye):
            self.alive = False

    def on_data(self, _, server, message, payload):
        if server in self.servers:
            for transfer in self.courier.receive(self.servers.index(server), message, payload, now=0.0):
                self.pipeline.on_carried(transfer)
            self.advance()

    def advance(self):
        pipeline, job = self.pipeline, self.job
        pipeline.start_due()
        if pipeline.staged or pipeline.reduced:
            report = LocalReport(
                self.rank - job.topology.first_rank[self.machine], tuple(pipeline.staged), tuple(pipeline.reduced)
            )
            pipeline.staged, pipeline.reduced = [], []
            job.post_in_order(("report", self.rank), self, lambda: job.order(self.machine, report))
        self.courier.send()
        if self.leaving and self.goodbye_epoch < self.epoch and pipeline.idle and self.courier.exchange.settled:
            self.goodbye_epoch = self.epoch
            job.tell_scheduler(self, Goodbye(False, self.epoch))


class Simulation:
    """A script is a generator that yields operations to submit, and lists of operations to wait for."""

    def __init__(self, local_sizes, shares, tuning, seed=None, duplication=0.0, grant_bytes=1 << 22, min_workers=0):
        self.random = random.Random(seed) if seed is not None else None
        self.duplication, self.grant_bytes, self.topology = duplication, grant_bytes, Topology(local_sizes)
        self.scheduler = SchedulerState("job", len(local_sizes), len(shares), 300, 0, min_workers)
        self._identity = Register("server", len(local_sizes), len(shares), "host", 1, "spare", min_workers=min_workers)
        self.orderings = [LocalOrdering(self.topology, machine) for machine in range(len(local_sizes))]
        self.in_transit, self.in_order, self.peers, self.servers, self.workers = [], {}, {}, [], []
        self.grants = self.most_held = self.moves = 0
        self.exit = None
        for share in shares:
            self.add_server(share)
        for machine, size in enumerate(local_sizes):
            regions = [OwnedRegion(1 << 24) for _ in range(size if size > 1 else 0)]
            for local_rank in range(size):
                reducer = SharedMemoryReducer(local_rank, [r.reference for r in regions]) if regions else None
                self.workers.append(Worker(self, len(self.workers), tuning(len(self.workers)), reducer))
                place = {"machine": machine, "local_rank": local_rank, "local_size": size, "address": f"host {machine}"}
                self.register(self.workers[-1], self._identity._replace(role="worker", **place))
            for region in regions:
                region.close()
        self.pipelines, self.stats = [w.pipeline for w in self.workers], [w.stats for w in self.workers]
        while mail := next(filter(None, self.in_order.values()), None):
            mail.popleft()[1]()

    def register(self, member, identity):
        self.peers[member.peer] = member
        self.tell_scheduler(member, identity)

    def add_server(self, weight=1.0):
        self.servers.append(Server(self, weight, len(self.servers)))
        self.register(self.servers[-1], self._identity._replace(port=self.servers[-1].port))

    def kill(self, members):
        """What they have already sent may still arrive, before or after the scheduler notices."""
        for member in members:
            member.alive = False
            self.post_in_order(member.peer, None, lambda m=member: self.schedule(PeerLostEvent(m.peer)))

    def expel(self, server):
        """It was only frozen, and goes on with its old epoch."""
        self.peers.pop(server.peer, None)
        self.post_in_order(server.peer, None, lambda: self.schedule(PeerLostEvent(server.peer)))

    def drop_connection(self, worker, server):
        """Any of the messages under way are lost."""
        self.in_transit = [m for m in self.in_transit if m[1:3] != (worker, server) or self.random.random() < 0.5]
        self.tell_scheduler(worker, Dropped(server.port))

    def tell_scheduler(self, member, message):
        self.post_in_order(member.peer, None, lambda: self.schedule(MessageEvent(member.peer, message)))

    def schedule(self, event):
        for action in self.scheduler.handle(event, 0):
            if isinstance(action, Send) and (member := self.peers.get(action.peer)):
                self.post_in_order(("to", action.peer), member, lambda m=member, a=action: m.on_control(a.message))
            elif isinstance(action, Exit):
                self.exit = action

    def post(self, deliver, worker, server, message, payload):
        frame = wire.pack(message)
        self.grants += isinstance(message, Grant)
        self.in_transit.append((deliver, worker, server, frame, bytes(payload)))
        return len(frame) + len(payload)

    def post_in_order(self, connection, receiver, deliver):
        """Control messages, and those within a machine, keep their order and never repeat."""
        self.in_order.setdefault(connection, deque()).append((receiver, deliver))

    def order(self, machine, report):
        for member, order in self.orderings[machine].handle(report).items():
            worker = self.workers[self.topology.first_rank[machine] + member]
            self.post_in_order(
                ("order", worker.rank), worker, lambda w=worker, o=order: (w.pipeline.on_order(o), w.advance())
            )

    def deliver_one(self):
        index = self.random.randrange(len(self.in_transit)) if self.random else 0
        repeats = self.random and self.random.random() < self.duplication
        deliver, worker, server, frame, payload = self.in_transit[index] if repeats else self.in_transit.pop(index)
        if deliver.__self__.alive:
            deliver(worker, server, wire.unpack(frame), memoryview(payload))

    def deliver_in_order(self, mail):
        receiver, deliver = mail.popleft()
        if receiver is None or receiver.alive:
            deliver()

    def run(self, scripts, faults=None):
        """`faults` maps the number of a move to something that happens just before it."""
        scripts, awaited, quiet_ticks = dict(zip(self.workers, scripts, strict=True)), {}, 0

        def resume(worker):
            request = next(scripts[worker], None)
            awaited[worker] = request if isinstance(request, list) else []
            if request is None:
                del scripts[worker]
                worker.leaving = True
            elif not isinstance(request, list):
                worker.pipeline.submit(request)
            worker.advance()

        while not self.exit:
            if faults and self.moves in faults:
                faults.pop(self.moves)()
            moves = [(resume, w) for w in scripts if w.alive and all(op.done for op in awaited.get(w, []))]
            moves += [(self.deliver_in_order, mail) for mail in self.in_order.values() if mail]
            moves += [
                (s.finish_fold, self.random.randrange(len(s.folding)) if self.random else 0)
                for s in self.servers
                if s.folding and s.alive
            ]
            moves += [(self.deliver_one,)] * min(len(self.in_transit), 3)
            living = [worker for worker in self.workers if worker.alive]
            if not moves:
                if (quiet_ticks := quiet_ticks + 1) > 100:
                    raise Deadlock(f"ranks {[worker.rank for worker in living]} are stuck")
                for worker in living:
                    worker.courier.confirm()
                continue
            if living and self.random and self.random.random() < 0.03:
                self.random.choice(living).courier.confirm()
            function, *arguments = self.random.choice(moves) if self.random else moves[0]
            function(*arguments)
            self.moves += 1
        if self.exit.error:
            raise self.exit.error
        members = [server for server in self.servers if server.alive and server.peer in self.peers and server.state]
        assert all(server.state.idle for server in members if server.roster.epoch == max(w.epoch for w in self.workers))
