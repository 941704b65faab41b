"""A whole job's real state machines and codecs in one thread, on a network that reorders and duplicates."""

import random
from collections import deque

from psrt.net import wire
from psrt.net.bulk import Payload, new_buffer
from psrt.net.messages import Grant, LocalReport
from psrt.net.shared_memory import OwnedRegion
from psrt.net.topology import Topology
from psrt.server.folding import run_folds
from psrt.server.state import PushEvent, Reply, ServerState
from psrt.worker.courier import Courier
from psrt.worker.exchange import Exchange
from psrt.worker.local_order import LocalOrdering
from psrt.worker.pipeline import Pipeline
from psrt.worker.placement import Placement
from psrt.worker.staging import SharedMemoryReducer
from psrt.worker.stats import Stats
from psrt.worker.tuning import Tuner

EPOCH = 3


class Deadlock(AssertionError):
    pass


class Link:
    def __init__(self, job, rank, server):
        self.job, self.rank, self.server = job, rank, server

    def reserve(self, length):
        return Payload(new_buffer(length))

    def send(self, message, payload=None):
        return self.job.post(self.job.to_server, self.rank, self.server, message, payload)


class Simulation:
    """A script is a generator that yields operations to submit, and lists of operations to wait for."""

    def __init__(self, local_sizes, shares, tuning, seed=None, duplication=0.0, grant_bytes=1 << 22):
        self.random = random.Random(seed) if seed is not None else None
        self.duplication, self.topology = duplication, Topology(local_sizes)
        self.servers = [ServerState(self.topology, EPOCH, grant_bytes) for _ in shares]
        self.orderings = [LocalOrdering(self.topology, machine) for machine in range(len(local_sizes))]
        self.in_transit, self.local_mail = [], {}
        self.grants = self.most_held = 0
        self.couriers, self.pipelines, self.stats = [], [], []
        for machine, size in enumerate(local_sizes):
            regions = [OwnedRegion(1 << 24) for _ in range(size if size > 1 else 0)]
            for local_rank in range(size):
                rank = len(self.pipelines)
                exchange = Exchange(Placement(shares), Tuner(len(shares), *tuning(rank)), EPOCH, machine)
                self.stats.append(Stats())
                links = [Link(self, rank, server) for server in range(len(shares))]
                self.couriers.append(Courier(exchange, links, machine, self.stats[-1]))
                reducer = SharedMemoryReducer(local_rank, [r.reference for r in regions]) if regions else None
                self.pipelines.append(Pipeline(self.topology, machine, self.couriers[-1], reducer))
            for region in regions:
                region.close()

    def post(self, deliver, rank, server, message, payload):
        frame, data = wire.pack(message), memoryview(bytes(payload.data) if payload else b"")
        self.grants += isinstance(message, Grant)
        self.in_transit.append(lambda: deliver(rank, server, wire.unpack(frame), data))
        return len(frame) + len(data)

    def to_server(self, rank, server, push, payload):
        for action in self.servers[server].handle(PushEvent(rank, push, payload)):
            deliveries = run_folds(action) if isinstance(action, Reply) else [(action.rank, action.grant, None)]
            for receiver, message, result in deliveries:
                self.post(self.to_worker, receiver, server, message, result)
        self.most_held = max(self.most_held, *self.servers[server].held_bytes)

    def to_worker(self, rank, server, message, payload):
        for transfer in self.couriers[rank].receive(server, message, payload, now=0.0):
            self.pipelines[rank].on_carried(transfer)
        self.advance(rank)

    def advance(self, rank):
        pipeline, machine = self.pipelines[rank], self.topology.machine_of[rank]
        pipeline.start_due()
        if pipeline.staged or pipeline.reduced:
            local_rank = rank - self.topology.first_rank[machine]
            report = LocalReport(local_rank, tuple(pipeline.staged), tuple(pipeline.reduced))
            pipeline.staged, pipeline.reduced = [], []
            self.post_locally(("report", rank), lambda: self.order(machine, report))
        self.couriers[rank].send()

    def post_locally(self, connection, deliver):
        """A machine's own sockets keep order, and never repeat."""
        self.local_mail.setdefault(connection, deque()).append(deliver)

    def order(self, machine, report):
        for member, order in self.orderings[machine].handle(report).items():
            rank = self.topology.first_rank[machine] + member
            self.post_locally(("order", rank), lambda r=rank, o=order: (self.pipelines[r].on_order(o), self.advance(r)))

    def deliver_one(self):
        index = self.random.randrange(len(self.in_transit)) if self.random else 0
        repeats = self.random and self.random.random() < self.duplication
        (self.in_transit[index] if repeats else self.in_transit.pop(index))()

    def run(self, scripts):
        scripts, awaited = dict(enumerate(scripts)), {}

        def resume(rank):
            request = next(scripts[rank], None)
            awaited[rank] = request if isinstance(request, list) else []
            if request is None:
                del scripts[rank]
            elif not isinstance(request, list):
                self.pipelines[rank].submit(request)
                self.advance(rank)

        while True:
            moves = [lambda r=r: resume(r) for r in scripts if all(op.done for op in awaited.get(r, []))]
            moves += [lambda mail=mail: mail.popleft()() for mail in self.local_mail.values() if mail]
            moves += [self.deliver_one] * min(len(self.in_transit), 3)
            if not moves:
                break
            (self.random.choice(moves) if self.random else moves[0])()
        if scripts:
            raise Deadlock(f"ranks {list(scripts)} are stuck")
        assert all(server.idle for server in self.servers) and all(pipeline.idle for pipeline in self.pipelines)
