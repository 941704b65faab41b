"""Schedulers that die, freeze and are cut off, and networks that split. Run this file for any range of seeds."""

import functools
import random
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from psrt.consensus.follower import Follower
from psrt.errors import PeerLostError, SetupError
from psrt.protocol.succession import Electorate, Electorates, Standby

sys.path.append(str(Path(__file__).parents[1] / "support"))
from simulated_succession import Succession
from test_simulated_faults import assert_they_mattered, in_place

from psrt.consensus import electorate
from psrt.consensus.leader import Leader
from psrt.protocol.messages import StoreRequest

STEPS = 3


def script(job, worker, first_steps):
    """Each step adds a bit for each rank, draws a number from the store, and ends at a boundary."""
    worker.sums, worker.numbers = {}, []
    for step in range(first_steps[worker.roster.generation], STEPS):
        worker.sums[step] = bits = np.full(1100, 1 << worker.member, np.int64)
        job.asked[worker] = request = SimpleNamespace(done=False)
        job.tell_scheduler(worker, StoreRequest(step, "add", "tickets", b"1", b""))
        yield from (operation := in_place("who", bits, "sum"), [operation, request])
        worker.numbers.append(request.value)
        first_steps[worker.roster.generation + 1] = step + 1
        yield from worker.sync()


def new_job(seed, min_workers):
    chance = random.Random(seed)
    local_sizes = chance.choice([(1, 1, 1), (1, 1, 1, 1), (2, 1, 1)])
    job = Succession(local_sizes, [1.0] * chance.randint(2, 4), lambda _: (0, 0), seed, min_workers=min_workers)
    return job, chance


def run(job, chance, faults, apart=0.0):
    """A fault comes some moves after the last, and `apart` seconds if that is positive."""
    first_steps, due = {0: 0}, SimpleNamespace(move=chance.randrange(80), clock=0.0)

    def strike():
        if faults and job.moves >= due.move and job.clock >= due.clock:
            faults.pop(0)()
            due.move, due.clock = job.moves + chance.choice([0, 3, 10, 40]) * (not apart), job.clock + apart
        elif faults and not job.possible_moves():
            due.move = 0 if chance.random() < 0.1 else due.move
        if not apart and chance.random() < 0.02:
            job.tick()

    job.newcomer = lambda: job.add_machine(1, lambda worker: script(job, worker, first_steps))
    job.run([script(job, worker, first_steps) for worker in job.workers], strike)
    finished = [worker for worker in job.workers if worker.has_finished and hasattr(worker, "sums")]
    numbers = [number for worker in finished for number in worker.numbers]
    assert len(set(numbers)) == len(numbers), "the store gave a number twice"
    for step in range(STEPS):
        assert len({worker.sums[step].tobytes() for worker in finished if step in worker.sums}) <= 1
    assert not [w.error for w in job.workers if not isinstance(w.error, PeerLostError | SetupError | None)]
    return finished


def split(job, chance):
    processes = [job.first, *job.servers, *sorted({worker.machine for worker in job.workers})]
    side = {process: chance.randrange(2) for process in processes}
    job.sides = {
        p: side[getattr(p, "machine", p) if p in job.workers else p] for p in (job.first, *job.servers, *job.workers)
    }
    job.fired["partition"] += len(set(job.sides.values())) > 1


def check_a_lost_scheduler(seed):
    """Nobody else is harmed, so every rank finishes, and every message has counted once."""
    job, chance = new_job(seed, min_workers=0)
    fault = chance.choice(
        [lambda: job.kill([job.first]), lambda: job.frozen.add(job.first), lambda: job.sides.update({job.first: 1})]
    )
    later = chance.choice([job.heal, lambda: job.first.alive or job.restart_first_scheduler(), lambda: None])
    finished = run(job, chance, [fault, later], apart=chance.uniform(0.1, 12))
    size = len(job.workers)
    assert len(finished) == size, [worker.error for worker in job.workers]
    assert sorted(number for worker in finished for number in worker.numbers) == list(range(1, size * STEPS + 1))
    assert all((bits == (1 << size) - 1).all() for worker in finished for bits in worker.sums.values())
    return job.fired


def check_a_partition(seed):
    """One side at most goes on. It does, if it has a majority, a standby and a worker."""
    job, chance = new_job(seed, min_workers=1)
    (voters,) = job.workers[0].follower.electorates.pending
    finished = run(job, chance, [functools.partial(split, job, chance)], apart=1)
    if has_worked := [
        w
        for w in finished
        if any(len(roster.local_sizes) != len(w.roster.local_sizes) for roster in job.rosters.values())
    ]:
        assert len({job.sides[worker] for worker in has_worked}) == 1
    for side in {*job.sides.values()} if not any(worker.leaving for worker in job.workers) else ():
        machines = {worker.machine for worker in job.workers if job.sides[worker] == side}
        servers = {server.port for server in job.servers if job.sides[server] == side}
        has_standby = any(standby.server in servers for standby in voters.standbys)
        assert not (machines and has_standby and 2 * (len(machines) + len(servers)) > len(voters.voters))
    job.fired["one side went on"] += 0 < len(finished) < len(job.workers)
    return job.fired


def check_anything(seed):
    """The job may fail, but it never hangs, and never has two schedulers."""
    job, chance = new_job(seed, min_workers=1)

    def anyone():
        return chance.choice([member for member in (*job.servers, *job.workers) if member.alive])

    kinds = [
        lambda: job.kill(filter(None, [job.in_office()])),
        lambda: job.frozen.update(filter(None, [job.in_office()])),
        lambda: job.kill([anyone()]),
        lambda: job.first.alive or job.restart_first_scheduler(),
        lambda: job.newcomer(),
        job.add_server,
        *[lambda: split(job, chance), job.heal] * 2,
        *[lambda: job.false_alarm(anyone())] * 4,
    ]
    faults = [*chance.choices(kinds, k=chance.randint(2, 8)), job.heal]

    def kill_successor():
        kinds[0]() if job.fired["takeover"] else faults.insert(0, kill_successor)

    if chance.random() < 0.25:
        faults[:0] = kinds[0], kill_successor
    job.fired["survival"] += bool(run(job, chance, faults))
    job.fired["second takeover"] += job.fired["takeover"] > 1
    return job.fired


CHECKS = {
    check_a_lost_scheduler: ["takeover", "scheduler death"],
    check_a_partition: ["takeover", "partition", "one side went on"],
    check_anything: ["takeover", "second takeover", "scheduler death", "partition", "survival"],
}


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize(
    "seeds", [range(40), pytest.param(range(40, 1000), marks=pytest.mark.long)], ids=["few", "many"]
)
def test_no_epoch_has_two_schedulers(check, seeds):
    assert_they_mattered(check, seeds, CHECKS[check])


def test_it_is_the_majority_that_makes_this_work(monkeypatch):
    monkeypatch.setattr(electorate.Mandate, "could_elect", lambda *_: False)
    with pytest.raises(AssertionError, match=r"two versions|deposed"):
        for seed in range(100):
            check_a_partition(seed)


def test_it_is_the_carried_entries_that_make_early_answers_safe(monkeypatch):
    monkeypatch.setattr(Leader, "_carries_entries", lambda *_: True)
    with pytest.raises(AssertionError):
        for seed in range(100):
            check_a_lost_scheduler(seed)


def test_a_slow_standby_gets_another_turn_when_the_last_one_dies():
    slow, dying = Standby(0, 10, "slow", 1), Standby(1, 11, "dying", 2)
    follower = Follower(b"worker", patience=3.0)
    follower.hear(Electorates("job", 0, 1, (Electorate((slow, dying), (10, 11, 12)),)), 0.0)
    follower.lose("the scheduler died", 0.0, is_certain=True)
    follower.tick(3.0)
    assert follower.candidate == dying
    follower.lose("it died", 4.0, is_certain=True)
    assert follower.candidate == slow
    with pytest.raises(PeerLostError, match="the scheduler died; no server"):
        follower.tick(7.0)


if __name__ == "__main__":
    totals = Counter()
    for seed in range(*map(int, sys.argv[1:])):
        try:
            totals.update(["schedules", *+list(CHECKS)[seed % len(CHECKS)](seed)])
        except BaseException:
            print("seed", seed)
            raise
    print(dict(totals))
