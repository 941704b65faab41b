"""Step boundaries at which the dead lose their ranks and newcomers get theirs, with old frames still under way."""

import functools

import numpy as np
import pytest
from simulation import Simulation
from test_simulated_faults import AtRandom, assert_they_mattered, chaotic, drop, gradient, in_place

STEPS = 5
# Values depend on the rank, and random streams and state on the step, so a stale push would show.
MODEL = {"dense": "none", "rotated": "rotate:bits=4", "signs": "onebit", "summed": "thc"}


def one_step(rank, step):
    results = {name: gradient(name, rank, step).copy() for name in MODEL}
    operations = [in_place(name, results[name], codec=codec) for name, codec in MODEL.items()]
    yield from (*operations[:: -1 if rank % 2 else 1], operations)
    return {name: array.tobytes() for name, array in results.items()}


@functools.cache
def fresh_job(local_sizes, first_step):
    """What a job of these machines computes, if it starts at that step."""
    results = {}

    def script(rank):
        for step in range(first_step, STEPS):
            results[step] = yield from one_step(rank, step)

    Simulation(local_sizes, [1.0], lambda rank: (1 << 20, 64)).run(map(script, range(sum(local_sizes))))
    return results


def check_regrouping(seed):
    job, chance, local_sizes = chaotic(seed, min_workers=1)
    first_steps, results = {0: 0}, {}

    def script(worker):
        for step in range(first_steps[worker.roster.generation], STEPS):
            of_step = yield from one_step(worker.rank, step)
            roster = worker.roster
            results.setdefault((step, roster.generation), []).append((worker, roster, of_step))
            first_steps[roster.generation + 1] = step + 1
            yield from worker.sync()

    machine = chance.randrange(len(local_sizes))
    death = functools.partial(job.kill, [worker for worker in job.workers if worker.machine == machine])
    arrival = functools.partial(job.add_machine, chance.choice([1, 2]), script)
    faults = chance.choice([[death], [arrival], [death, arrival]]) + [drop(job, chance)] * chance.randrange(3)
    job.run(map(script, job.workers), strikes := AtRandom(job, chance, faults, 2 * (len(MODEL) + 1)))
    assert not strikes.left

    assert {step for step, _ in results} == set(range(STEPS)) and len(results) == STEPS, seed
    for (step, generation), of_ranks in results.items():
        survivors = [of_step for worker, _, of_step in of_ranks if death not in faults or worker.machine != machine]
        assert all(of_step == survivors[0] for of_step in survivors), seed
        rosters = [roster for _, roster, _ in of_ranks]
        assert len({roster.rank for roster in rosters}) == len(rosters), seed
        if not any(roster.absent for roster in rosters):
            assert survivors[0] == fresh_job(rosters[0].local_sizes, first_steps[generation])[step], seed
            job.fired["renumbered step"] += generation > 0
    return job.fired


@pytest.mark.parametrize(
    "seeds", [range(20), pytest.param(range(20, 400), marks=pytest.mark.long)], ids=["few", "many"]
)
def test_a_renumbered_job_computes_what_a_fresh_one_would(seeds):
    kinds = ["renumbering", "renumbered step", "new rank", "newcomer", "old numbering", "worker death", "lost frame"]
    assert_they_mattered(check_regrouping, seeds, kinds, share=0.2)


def test_a_boundary_at_which_nothing_has_changed_is_only_a_barrier():
    job = Simulation((2, 1), [1.0], lambda rank: (1, 1), seed=0, min_workers=1)

    def script(worker):
        for step in range(2):
            assert (yield from one_step(worker.rank, step)) == fresh_job((2, 1), 0)[step]
            assert not (yield from worker.sync())

    job.run(map(script, job.workers))
    assert not job.fired["renumbering"]


def test_a_newcomer_takes_part_in_names_that_the_others_have_long_used():
    job, sums = Simulation((1, 1), [1.0], lambda rank: (1, 1), 0, duplication=0.3, min_workers=1), []

    def count(worker):
        yield from (operation := in_place("count", ones := np.ones(9000, np.int32), "sum"), [operation])
        sums.extend(set(ones))

    def script(worker):
        for _ in range(10):
            yield from count(worker)
        if worker.rank == 0:
            job.add_machine(2, count)
        while not (yield from worker.sync()):
            continue
        yield from count(worker)

    job.run(map(script, job.workers))
    assert sums == [2] * 20 + [4] * 4 and job.fired["old numbering"]
