"""What bounds a worker's memory and traffic: retained results, declarations by number, and the window."""

import heapq
import random
from collections import Counter

import numpy as np
import pytest
import reference
from data_frames import Kind, kind_of, offers_in
from simulation import Simulation, Worker
from test_simulated_faults import at_move
from test_simulation import in_place

from psrt import _native
from psrt.compression.registry import BUILT_IN

CHUNK_BYTES = 4 * 4096


def one_after_another(arrays, names, codecs):
    for array, name, codec in zip(arrays, names, codecs, strict=True):
        yield from (operation := in_place(name, array, codec), [operation])


class DeafRank(Simulation):
    """Rank 1 pushes all it has, but gets no results until the job has stood still for a while."""

    def __init__(self, seed, **options):
        self.withheld, self.most_retained, self.pushed_meanwhile = [], 0, 0
        tuning = [(CHUNK_BYTES, 2), (1 << 20, 64)]
        super().__init__([1, 1], [0.5, 0.5], tuning.__getitem__, seed, 0.1, **options)

    def post(self, frame):
        if self.withheld is not None and frame.receiver is self.workers[1] and frame.payload:
            return self.withheld.append(frame)
        super().post(frame)

    def on_quiet(self):
        if self.withheld and self.quiet_ticks > 5:
            self.pushed_meanwhile = self.workers[0].meter.read().dense_bytes_sent
            self.in_transit, self.withheld = self.withheld, None
        super().on_quiet()

    def exchange(self, chunks):
        arrays = [np.full(4096 * chunks, rank, np.float32) for rank in range(2)]
        self.run([one_after_another([array], "w", ["none"]) for array in arrays], self.watch)
        assert (np.array(arrays) == 0.5).all() and not self.workers[0].native.retained_bytes

    def watch(self):
        self.most_retained = max(self.most_retained, self.workers[0].native.retained_bytes)


@pytest.mark.parametrize("seed", range(5))
def test_a_worker_holds_back_while_another_lacks_its_results_and_then_goes_on(seed):
    bound = 20 * CHUNK_BYTES
    (bounded := DeafRank(seed, retained_bytes=bound)).exchange(100)
    # What was in flight when it reached the bound still returns.
    assert bound < bounded.most_retained <= bound + 3 * CHUNK_BYTES
    assert bound - CHUNK_BYTES <= bounded.pushed_meanwhile <= bound + 3 * CHUNK_BYTES
    (free := DeafRank(seed)).exchange(100)
    assert free.most_retained >= free.pushed_meanwhile == 100 * CHUNK_BYTES


@pytest.mark.parametrize("seed", range(10))
def test_workers_that_all_hold_back_in_opposite_orders_still_finish(seed):
    job = Simulation([1, 2, 1], [0.5, 0.5], lambda rank: (1, 1), seed, 0.1, retained_bytes=1)
    arrays, most = np.ones((4, 3, 20 * 4096), np.float32) * np.arange(4, dtype=np.float32)[:, None, None], [0]

    def script(rank):
        operations = [in_place(name, array) for name, array in zip("abc", arrays[rank], strict=True)]
        yield from (*operations[:: -1 if rank % 2 else 1], operations)

    job.run(map(script, range(4)), lambda: most.append(job.workers[0].native.retained_bytes))
    assert (arrays == 1.5).all() and job.fired["grant"] and max(most) > 4 * job.workers[0].native.window.bytes


class Recorded(Simulation):
    def __init__(self, *arguments):
        self.offers = []
        super().__init__(*arguments)

    def post(self, frame):
        if kind_of(frame.header) == Kind.push:
            self.offers += offers_in(frame.header)[0]
        super().post(frame)


# Some have one length and one size of payload, so that only the declaration tells them apart.
FORMS = [
    ((30_000,), "none"), ((100, 300), "none"), ((30_000,), "fp16"), ((30_000,), "bf16"), ((5,), "none"), ((0,), "none"),
    ((30_000,), "onebit"), ((9000,), "thc"), ((40, 100), "powersgd:rank=2"), ((9000,), "topk:clip=rms"),
    ((1,) * 30 + (9000,), "rotate"),
]  # fmt: skip


def through_forms(job, name, forms, before_move=lambda: None):
    values = [np.random.default_rng(rank) for rank in range(len(job.workers))]
    arrays = [[chance.standard_normal(shape, np.float32) for shape, _ in forms] for chance in values]
    names, codecs = [name] * len(forms), [codec for _, codec in forms]
    job.run([one_after_another(of_rank, names, codecs) for of_rank in arrays], before_move)
    return [[array.tobytes() for array in of_rank] for of_rank in arrays]


def calm(servers=1):
    return Recorded([2, 1], [1.0] * servers, lambda rank: (1 << 20, 64))


@pytest.mark.parametrize(
    "seeds", [range(15), pytest.param(range(15, 300), marks=pytest.mark.long)], ids=["few", "many"]
)
def test_a_name_may_change_its_shape_and_codec_from_round_to_round(seeds):
    for seed in seeds:
        chance = random.Random(seed)
        # A form often stays for a few rounds, and often returns. One name in two is on the edge of being remembered.
        forms = [form for form in chance.choices(chance.sample(FORMS, 4), k=8) for _ in range(chance.randint(1, 3))]
        name = "w" * chance.choice([1, chance.randrange(930, 952)])
        job = Recorded([2, 1], [1 / 3] * 3, lambda rank: (1, 2), seed, 0.3)
        # With as many servers, since one that owns nothing of a small form keeps the residual of an earlier one.
        assert through_forms(job, name, forms) == through_forms(calm(servers=3), name, forms), seed
        assert job.fired["duplicate"] and job.fired["reorder"], seed
        assert len(name) > 1 or not all(offer.declaration for offer in job.offers), seed


def test_a_tensor_is_declared_only_until_a_server_has_answered_it():
    through_forms(job := calm(), "w", [FORMS[0]] * 3 + [FORMS[2]] * 2 + [FORMS[0]])
    declared = {offer.round: bool(offer.declaration) for offer in job.offers}
    assert list(declared.values()) == [True, False, False, True, False, True]


@pytest.mark.parametrize("name", ["n" * 3000, "层" * 20_000], ids=["3 kB", "60 kB"])
def test_a_long_name_travels_with_every_offer_and_survives_a_recovery(name):
    forms, fired = [((30_000,), "rotate")] * 3, Counter()
    for seed in range(8):
        job = Recorded([2, 1], [0.5, 0.5], lambda rank: (1, 2), seed, 0.2)
        death = at_move(job, 40 + 10 * seed, lambda job=job: job.kill(job.servers[:1]))
        assert through_forms(job, name, forms, death) == through_forms(calm(), name, forms), seed
        assert all(name.encode() in offer.declaration for offer in job.offers)
        fired += job.fired
    assert fired["server death"] and fired["held result"]


RATE, NEAR, FAR = 25e6, 0.002, 0.4


def test_a_window_asks_for_the_round_trip_when_its_rate_falls_and_then_fills_the_longer_path():
    window, now, asked = _native.Window(), 0.0, []
    window.measured_round_trip(NEAR, now)
    for round_trip, until in ((NEAR, 5), (FAR, 30)):
        while now < until:
            piece = window.partition_bytes(1.0)
            window.delivered(piece, True, now := now + piece / min(RATE, window.bytes / round_trip))
            if window.needs_round_trip:
                asked.append(now)
                window.measured_round_trip(round_trip, now := now + round_trip)
        assert window.round_trip == round_trip and RATE * round_trip < window.bytes < RATE * (4 * round_trip + 0.2)
    assert 5 < asked[0] < 10 and len(asked) < 10


def test_a_window_that_the_user_set_ignores_the_round_trip():
    window = _native.Window(5000, 3)
    window.measured_round_trip(FAR, 0.0)
    for tick in range(1000):
        window.delivered(5000 if tick < 500 else 50, True, tick / 100)
    assert window.bytes == 15000 and not window.needs_round_trip


class LongPath(Simulation):
    """Each worker's frames queue for a link of `RATE`, and all frames then take half a round trip."""

    seconds_per_move = 0

    def __init__(self):
        self.round_trip, self.on_the_way, self.busy_until = NEAR, [], {}
        super().__init__([1, 1], [1.0], lambda rank: (0, 0))

    def post(self, frame):
        leaves = self.now
        if isinstance(frame.sender, Worker):
            leaves = max(leaves, self.busy_until.get(frame.sender, 0)) + len(frame.payload) / RATE
            self.busy_until[frame.sender] = leaves
        heapq.heappush(self.on_the_way, (leaves + self.round_trip / 2, frame.number, frame))

    def on_quiet(self):
        if not self.on_the_way:
            return super().on_quiet()
        self.now, _, frame = heapq.heappop(self.on_the_way)
        self.in_transit.append(frame)


@pytest.mark.parametrize(
    ("pauses", "lingers"),
    [(True, False), (False, False), (True, True)],
    ids=["steps", "a standing backlog", "a tensor that waits for its peer"],
)
def test_a_job_regains_its_rate_after_the_round_trip_has_grown(pauses, lingers):
    job, log = LongPath(), []
    arrays = np.zeros((2, 2, 6_250_000), np.float32)  # a second's worth each

    def script(rank):
        pending, lingering = [], in_place("late", np.zeros(10, np.float32))
        yield from [lingering] * (lingers and rank == 0)
        for step in range(14):
            job.round_trip = FAR if step > 3 else job.round_trip
            pending.append(in_place("ab"[step % 2], arrays[rank, step % 2]))
            yield from (pending[-1], pending if pauses else pending[:-1])
            log.extend([(job.now, job.workers[0].native.window)] * (rank == 0))
        yield from [lingering] * (not lingers or rank == 1)
        yield [*pending, lingering]

    job.run(map(script, range(2)))
    (near_time, near), (last_time, far) = log[3], log[-1]
    assert near.round_trip < 10 * NEAR and near.bytes < RATE * FAR / 2 and near_time - log[1][0] < 2.2
    assert 0.99 * FAR < far.round_trip < 1.5 * FAR and far.bytes > RATE * FAR
    assert (last_time - log[-4][0]) / 3 < 1.2 * (1 + FAR * pauses)


@pytest.mark.parametrize("spec", [*BUILT_IN, "rotate:bits=1,block=4096", "quant:downlink=rotate"])
def test_a_last_chunk_that_is_nearly_whole(spec):
    """Its payload can be larger than a whole chunk's, since rotate sends the last few elements as they are."""
    for shape in ((1, 4095), (3, 2730), (5, 13_107)):
        arrays = [np.random.default_rng(rank).standard_normal(shape, np.float32) for rank in range(2)]
        expected = reference.Job(spec, "x").mean(arrays)
        job = Simulation([1, 1], [0.5, 0.5], lambda rank: (1, 2), grant_bytes=1)
        job.run([one_after_another([array], ["x"], [spec]) for array in arrays])
        assert all(reference.agrees(array, expected) for array in arrays), shape
