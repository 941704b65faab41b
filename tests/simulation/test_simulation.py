import functools
import random
from collections import Counter

import numpy as np
import pytest
import reference
from data_frames import Kind, kind_of
from simulation import Deadlock, Simulation

from psrt import TensorMismatchError
from psrt.protocol.messages import TensorSpec
from psrt.worker.operation import Operation

SMALLEST_WINDOW = (1, 1)  # one partition of one chunk
MODEL = {
    "empty": (0, "none"), "scalar": (1, "none"), "dense": (30_000, "none"), "half": (9000, "fp16"),
    "rotated": (40_001, "rotate:bits=3"), "signs": (50_000, "onebit"), "sparse": (70_000, "topk:ratio=0.1"),
    "varying": (70_000, "threshold:threshold=2.0"), "summed": (9001, "thc"), "factored": ((70, 990), "powersgd:rank=2"),
    "plugged": (9000, "u8bit"), "clipped": (9000, "topk:ratio=0.1,clip=rms"),
}  # fmt: skip
STEPS = 3


@functools.cache
def values(name, rank, step):
    return np.random.default_rng([list(MODEL).index(name), rank, step]).standard_normal(MODEL[name][0], np.float32)


def in_place(name, array, codec="none", ranks=(), **options):
    memory = array.reshape(-1).view(np.uint8).data
    return Operation(TensorSpec(name, "float32", array.shape, "mean", codec, ranks), memory, memory, **options)


def train(job, order=lambda rank, step: list(MODEL), priority=lambda: 0, waits=True):
    """Every rank's results, by (name, step)."""
    results = [{} for _ in range(job.topology.size)]

    def script(rank):
        operations = []
        for step in range(STEPS):
            for name in order(rank, step):
                results[rank][name, step] = array = values(name, rank, step).copy()
                operations.append(in_place(name, array, MODEL[name][1], priority=priority()))
                yield operations[-1]
            if waits:
                yield operations
        yield operations

    job.run([script(rank) for rank in range(job.topology.size)])
    return results


def bits(results):
    return {key: array.tobytes() for key, array in results.items()}


def calm(local_sizes):
    return Simulation(local_sizes, [1.0], lambda rank: (1 << 20, 64))


@functools.cache
def undisturbed(*local_sizes):
    return bits(train(calm(local_sizes))[0])


def test_a_calm_job_computes_the_reference():
    results = train(calm([1, 1, 1]))[0]
    for name, (_, codec) in MODEL.items():
        job = reference.Job(codec, name)
        for step in range(STEPS):
            assert reference.agrees(results[name, step], job.mean([values(name, rank, step) for rank in range(3)]))


def test_machines_of_unequal_size_weigh_each_rank_equally_and_send_once():
    job = calm([3, 1, 2])
    expected = np.mean([values("dense", rank, 0) for rank in range(6)], 0)
    np.testing.assert_allclose(train(job)[4]["dense", 0], expected, atol=1e-6)
    model_bytes = 4 * STEPS * sum(np.prod(shape) for shape, _ in MODEL.values())
    sent = [worker.meter.read().dense_bytes_sent for worker in job.workers]
    assert sum(sent[:3]) == sent[3] == model_bytes


def check_schedule(seed):
    chance = random.Random(seed)
    local_sizes = [chance.choice([1, 1, 2, 3]) for _ in range(chance.randint(1, 4))]
    weights = [chance.choice([0, 1, 1, 3]) for _ in range(chance.randint(0, 3))] + [1]
    job = Simulation(
        local_sizes,
        [weight / sum(weights) for weight in weights],
        lambda rank: (chance.choice([0, 1, 3000, 40_000, 1 << 20]), chance.choice([0, 1, 1, 2, 16])),
        seed,
        duplication=0.2,
        grant_bytes=chance.choice([1, 50_000, 1 << 22]),
    )
    results = train(
        job, lambda rank, step: chance.sample(list(MODEL), len(MODEL)), lambda: chance.randrange(3), waits=seed % 2
    )
    assert all(bits(of_rank) == undisturbed(*local_sizes) for of_rank in results), seed
    assert job.fired["duplicate"] and job.fired["reorder"], seed
    return Counter(grants=job.fired["grant"] > 0, pings=job.sent[Kind.pong] > 0)


@pytest.mark.parametrize(
    "seeds", [range(15), pytest.param(range(15, 200), marks=pytest.mark.long)], ids=["few", "many"]
)
def test_no_schedule_changes_a_bit(seeds):
    schedules_with = sum(map(check_schedule, seeds), Counter())
    assert min(schedules_with["grants"], schedules_with["pings"]) > len(seeds) / 4


def opposite(rank, step):
    return list(MODEL)[:: -1 if rank % 2 else 1]


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 30))])
def test_opposite_orders_finish_at_the_smallest_window_in_bounded_memory(seed):
    job = Simulation([1, 1], [0.5, 0.5], lambda rank: SMALLEST_WINDOW, seed, duplication=0.2, grant_bytes=1)
    assert bits(train(job, opposite)[1]) == undisturbed(1, 1)
    assert job.fired["grant"] and job.fired["duplicate"] and job.fired["reorder"]
    assert job.most_held <= 2 * (4 + 6 * 4096)  # at their largest, the window's chunk and a granted one


def test_it_is_the_grants_that_prevent_deadlock():
    class WithoutGrants(Simulation):
        def post(self, frame):
            if kind_of(frame.header) != Kind.grant:
                super().post(frame)

    with pytest.raises(Deadlock):
        train(WithoutGrants([1, 1], [1.0], lambda rank: SMALLEST_WINDOW, 0), opposite)


def test_one_order_needs_no_grants():
    job = Simulation([1, 1, 1], [0.5, 0.5], lambda rank: SMALLEST_WINDOW)
    train(job)
    assert not job.sent[Kind.grant]


@pytest.mark.parametrize("seed", range(10))
def test_windows_full_of_tensors_that_the_other_sends_later_do_not_block_a_shared_one(seed):
    def script(rank):
        own, shared, other = (in_place(name, np.ones(50_000, np.float32)) for name in ("ab"[rank], "c", "ba"[rank]))
        yield from (own, shared, [shared], other, [own, other])

    job = Simulation([1, 1], [1.0], lambda rank: SMALLEST_WINDOW, seed)
    job.run([script(0), script(1)])
    assert job.workers[0].native.completed == 3 and job.fired["grant"]


@pytest.mark.parametrize("seed", range(20))
def test_subgroups_and_broadcasts(seed):
    group = tuple(sorted(random.Random(seed).sample(range(5), 1 + seed % 4)))
    arrays = [np.full(20_000, rank, np.float32) for rank in range(5)]
    copies = [np.full(70_001, rank, np.uint8) for rank in range(5)]

    def script(rank):
        ends = (copies[rank].data, None) if rank == seed % 5 else (None, copies[rank].data)
        operations = [Operation(TensorSpec("copy", "bytes", (70_001,), "copy"), *ends)]
        operations += [in_place("mean", arrays[rank], ranks=group)] if rank in group else []
        yield from (*operations, operations)

    (job := Simulation([2, 1, 2], [0.5, 0.5], lambda rank: (20_000, 1), seed, 0.2)).run(map(script, range(5)))
    assert job.fired["duplicate"]
    for rank in range(5):
        assert (copies[rank] == seed % 5).all()
        np.testing.assert_allclose(arrays[rank], np.mean(group) if rank in group else rank, rtol=1e-6)


@pytest.mark.parametrize("local_sizes", [[1, 1], [2]])
@pytest.mark.parametrize(
    "other, words", [((0, "none"), r"\[0\]"), ((900_000, "none"), "900000"), ((50_000, "bf16"), "bf16")]
)
def test_ranks_that_disagree_always_meet(local_sizes, other, words):
    def script(length, codec):
        operation = in_place("w", np.zeros(length, np.float32), codec)
        yield from (operation, [operation])

    for seed in range(5):
        job = Simulation(local_sizes, [0.25] * 4, lambda rank: SMALLEST_WINDOW, seed)
        with pytest.raises(TensorMismatchError, match=rf"'w': rank 0 .*\[50000\], but rank 1 .*{words}"):
            job.run([script(50_000, "none"), script(*other)])
