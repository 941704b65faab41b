"""Deaths, arrivals and lost messages at every step of the protocol."""

import functools
import itertools
import random
from collections import Counter

import numpy as np
import pytest
from data_frames import HEAD, Kind, kind_of
from simulation import Deadlock, Simulation

from psrt import PeerLostError, ProtocolError
from psrt.protocol.messages import TensorSpec
from psrt.worker.operation import Operation

STEPS = 3
STATELESS = {
    "dense": (9000, "none"),
    "one": (1, "none"),
    "rotated": (40_000, "rotate:bits=4"),
    "few": (9000, "threshold:threshold=1.0,feedback=0"),
}
STATEFUL = {
    "signs": (60_000, "onebit"),
    "factored": ((40, 100), "powersgd:rank=2"),
    "summed": (5000, "thc"),
    "plugged in": (5000, "u8bit:clip=rms"),
}


@functools.cache
def gradient(name, rank, step):
    shape = (STATELESS | STATEFUL)[name][0]
    return np.random.default_rng([len(name), rank, step]).standard_normal(shape, np.float32)


def in_place(name, array, op="mean", codec="none", **options):
    memory = array.reshape(-1).view(np.uint8).data
    return Operation(TensorSpec(name, str(array.dtype), array.shape, op, codec), memory, memory, **options)


def train(job, model, faults=lambda: None):
    """Each rank's results. "who" sums a bit for each rank and step, so it shows exactly what went into it."""
    results = [{} for _ in job.workers]

    def script(rank):
        for step in range(STEPS):
            results[rank]["who", step] = who = np.full(9000, 1 << (16 * step + 2 * rank), np.int64)
            operations = [in_place("who", who, "sum")]
            for name, (_, codec) in model.items():
                results[rank][name, step] = gradient(name, rank, step).copy()
                operations.append(in_place(name, results[rank][name, step], codec=codec))
            yield from (*operations[:: -1 if rank % 2 else 1], operations)

    job.run(map(script, range(len(results))), faults)
    return results


def bits(results):
    return {key: array.tobytes() for key, array in results.items()}


@functools.cache
def undisturbed(local_sizes, stateful):
    return bits(
        train(Simulation(local_sizes, [1.0], lambda rank: (1 << 20, 64)), STATEFUL if stateful else STATELESS)[0]
    )


def chaotic(seed, min_workers=0, simulation=Simulation):
    chance = random.Random(seed)
    local_sizes = chance.choice([(1, 1), (1, 1, 1), (2, 1), (1, 2, 1)][min_workers:])
    tuning = lambda rank: (chance.choice([0, 1, 40_000, 1 << 20]), chance.choice([0, 1, 3, 16]))  # noqa: E731
    grant_bytes, retained_bytes = chance.choice([1, 1 << 22]), chance.choice([1, 1 << 26])
    job = simulation(
        local_sizes, [1 / 3] * 3, tuning, seed, 0.1, grant_bytes, min_workers, retained_bytes=retained_bytes
    )
    return job, chance, local_sizes


def drop(job, chance):
    """Mostly a connection that has something to lose."""

    def strike():
        ends = [(f.sender, f.receiver) for f in job.in_transit if chance.random() < 0.9]
        busy = [pair if pair[0] in job.workers else pair[::-1] for pair in ends]
        job.drop_connection(*chance.choice(busy or [(chance.choice(job.living()), chance.choice(job.servers))]))

    return strike


def at_move(job, move, fault):
    faults = {move: fault}
    return lambda: faults.pop(job.moves, lambda: None)()


class AtRandom:
    """From any point of the job's progress on, and at the latest when the first rank is about to leave.

    They are close together half of the time, so that they strike during each other's recovery.
    """

    def __init__(self, job, chance, faults, operations):
        self.job, self.start, self.moves = job, chance.randrange(operations), 0
        self.left = dict(zip(chance.sample(range(chance.choice([25, 300])), len(faults)), faults, strict=True))

    def __call__(self):
        if not self.left:
            return
        if self.moves or any(worker.native.completed >= self.start for worker in self.job.workers):
            self.left.pop(self.moves, lambda: None)()
            self.moves += 1
        while self.left and any(worker.leaving for worker in self.job.workers):
            self.left.pop(min(self.left))()


def train_through(faults, job, chance, model):
    results = train(job, model, strikes := AtRandom(job, chance, faults, STEPS * (len(model) + 1)))
    assert not strikes.left
    return results


def assert_they_mattered(check, seeds, kinds, share=0.05):
    """Each kind must have struck work that was under way, in a good part of the schedules."""
    schedules_with = Counter(kind for seed in seeds for kind in +check(seed))
    assert {kind: schedules_with[kind] for kind in kinds if schedules_with[kind] < share * len(seeds)} == {}


def server_faults(job, chance):
    first, second = chance.sample(job.servers, 2)
    faults = [
        lambda: job.kill([first]),
        lambda: job.expel(second),
        job.add_server,
        drop(job, chance),
        drop(job, chance),
    ]
    return chance.sample(faults, chance.randint(1, 5))


def check_server_faults(seed, simulation=Simulation):
    job, chance, local_sizes = chaotic(seed, simulation=simulation)
    results = train_through(server_faults(job, chance), job, chance, STATELESS)
    assert all(bits(of_rank) == undisturbed(local_sizes, False) for of_rank in results), seed
    return job.fired


def check_dropped_connections_with_state(seed):
    job, chance, local_sizes = chaotic(seed)
    results = train_through([drop(job, chance)] * 3, job, chance, STATEFUL)
    assert all(bits(of_rank) == undisturbed(local_sizes, True) for of_rank in results), seed
    return job.fired


def check_a_new_server_with_state(seed):
    job, chance, local_sizes = chaotic(seed)
    results = train_through([job.add_server, drop(job, chance)], job, chance, STATEFUL)
    assert all(bits(of_rank) == undisturbed(local_sizes, True) for of_rank in results), seed
    return job.fired


def check_worker_deaths(seed):
    job, chance, local_sizes = chaotic(seed, min_workers=1)
    machines = chance.sample(range(len(local_sizes)), chance.randint(1, len(local_sizes) - 1))
    deaths = [functools.partial(job.kill, [w for w in job.workers if w.machine == machine]) for machine in machines]
    results = train_through(deaths + server_faults(job, chance)[:2], job, chance, STATEFUL)
    survivors = [worker.rank for worker in job.workers if worker.machine not in machines]
    assert all(bits(results[rank]) == bits(results[survivors[0]]) for rank in survivors), seed
    assert all(np.isfinite(array).all() for array in results[survivors[0]].values()), seed
    for step in range(STEPS):
        share = [sum(1 << (16 * step + 2 * w.rank) for w in job.workers if w.machine == m) for m in machines]
        living = sum(1 << (16 * step + 2 * rank) for rank in survivors)
        sound = {living + sum(itertools.compress(share, some)) for some in itertools.product((0, 1), repeat=len(share))}
        assert set(np.unique(results[survivors[0]]["who", step])) <= sound, seed
    return job.fired


NETWORK = ["duplicate", "reorder", "lost frame", "grant", "held result"]
SERVERS = ["server death", "expulsion", "new server"]
CHECKS = {
    check_server_faults: NETWORK + SERVERS,
    check_dropped_connections_with_state: NETWORK,
    check_a_new_server_with_state: ["new server", "moved residual", "held result"],
    check_worker_deaths: [*NETWORK, *SERVERS, "worker death"],
}


@pytest.mark.parametrize("check", CHECKS)
def test_no_round_is_lost_doubled_or_mixed(check):
    assert_they_mattered(check, range(40), CHECKS[check])


@pytest.mark.long
@pytest.mark.parametrize("check", CHECKS)
def test_the_same_on_thousands_of_schedules(check):
    assert_they_mattered(check, range(40, 750), CHECKS[check])


def test_a_server_may_die_at_every_single_move():
    def job():
        return Simulation((1, 1), [0.5, 0.5], lambda rank: (40_000, 2), seed=1)

    train(calm := job(), STATELESS)
    fired = Counter()
    for move in range(calm.moves):
        struck = job()
        results = train(struck, STATELESS, at_move(struck, move, functools.partial(struck.kill, struck.servers[:1])))
        assert all(bits(of_rank) == undisturbed((1, 1), False) for of_rank in results), move
        assert not struck.servers[0].alive
        fired += struck.fired
    assert fired["server death"] > calm.moves / 2 and fired["held result"]


def test_it_is_the_held_results_that_make_this_work():
    class WithoutHeldResults(Simulation):
        def post(self, frame):
            if kind_of(frame.header) == Kind.needs:
                frame.header = frame.header[: HEAD.size] + bytes(4) + frame.header[HEAD.size + 4 :]
            if kind_of(frame.header) != Kind.held:
                super().post(frame)

    with pytest.raises((Deadlock, ProtocolError)):
        for seed in range(100):
            check_server_faults(seed, WithoutHeldResults)


def broadcast(seed, death_at=None):
    job = Simulation((1, 2, 1), [0.5, 0.5], lambda rank: (20_000, 1), seed, 0.1, min_workers=1)
    copies = [np.full(100_000, rank + 7, np.uint8) for rank in range(4)]
    tensor = TensorSpec("copy", "bytes", (100_000,), "copy")
    operations = [Operation(tensor, *(None, copy.data)[:: -1 if rank == 0 else 1]) for rank, copy in enumerate(copies)]
    death = at_move(job, death_at, lambda: job.kill(job.workers[:1]))
    job.run([iter([operation, [operation]]) for operation in operations], death)
    (outcome,) = {type(operation.error) for operation in operations[1:]}
    assert outcome is PeerLostError or all((copy == 7).all() for copy in copies), seed
    return job, outcome


def test_a_broadcast_from_a_dead_root_arrives_or_raises_alike_on_all():
    # The deaths are spread from the first move of their schedules to the last.
    struck = [broadcast(seed, (broadcast(seed)[0].moves - 1) * seed // 39) for seed in range(40)]
    assert struck[0][1] is PeerLostError and struck[39][1] is type(None)
    in_mid_round = [outcome for job, outcome in struck if job.fired["worker death"]]
    assert len(in_mid_round) > 10 and set(in_mid_round) == {PeerLostError, type(None)}


def test_the_last_server_and_too_many_workers_end_the_job():
    job = Simulation((1, 1), [1.0], lambda rank: (20_000, 1), min_workers=2)
    with pytest.raises(PeerLostError, match=r"server 0 .* died"):
        train(job, STATELESS, at_move(job, 20, lambda: job.kill(job.servers)))
    job = Simulation((1, 1), [1.0], lambda rank: (20_000, 1), min_workers=2)
    with pytest.raises(PeerLostError, match=r"rank 1 .* leaves 1 workers, and PSRT_MIN_WORKERS is 2"):
        train(job, STATELESS, at_move(job, 20, lambda: job.kill(job.workers[1:])))
