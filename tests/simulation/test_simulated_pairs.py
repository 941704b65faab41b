"""Two machines get each other's pushes, and decode both."""

import numpy as np
import pytest
from simulation import Simulation
from test_simulated_faults import STATELESS, at_move, train

from psrt.protocol.messages import TensorSpec
from psrt.worker.operation import Operation

SHAPE = 301, 131


def results(local_sizes, codec, op="mean", ranks=(), idle=(), dtype="float32", seed=0):
    job = Simulation(local_sizes, [0.5, 0.5], lambda rank: (1 + 3000 * rank, 1 + rank), seed)
    members = ranks or range(sum(local_sizes))
    values = {rank: np.random.default_rng(rank).standard_normal(SHAPE).astype(dtype) for rank in members}

    def script(rank):
        if rank in values:
            values[rank][::3] = 0
            memory = values[rank].reshape(-1).view(np.uint8).data
            tensor = TensorSpec("x", dtype, SHAPE, op, codec, ranks)
            yield from (operation := Operation(tensor, None if rank in idle else memory, memory), [operation])

    job.run(map(script, range(sum(local_sizes))))
    [bits] = {(array + 0).tobytes() for array in values.values()}  # zeros of either sign
    return bits


@pytest.mark.parametrize(
    "how",
    [
        {"local_sizes": (1, 1)},
        {"local_sizes": (3, 2), "dtype": "float16"},
        {"local_sizes": (1, 2), "op": "sum"},
        {"local_sizes": (1, 1), "idle": (0,)},
        {"local_sizes": (2, 1, 2), "ranks": (0, 1, 4)},
    ],
    ids=str,
)
@pytest.mark.parametrize("spec", ["rotate:bits=1", "rotate:bits=3,feedback=worker", "rotate:bits=1,downlink=rotate"])
def test_the_way_down_adds_no_error(how, spec):
    assert results(codec=spec, **how) == results(codec=f"{spec.split(',downlink')[0]},downlink=none", **how)


@pytest.mark.parametrize(
    ("local_sizes", "settings"),
    [((1, 1, 1), ""), ((1, 1), ",feedback=1"), ((1, 1), ",downlink=rotate,downlink.bits=1")],
)
def test_otherwise_the_server_encodes_the_mean(local_sizes, settings):
    assert results(local_sizes, f"rotate:bits=2{settings}") != results(local_sizes, "rotate:downlink=none")


def test_a_survivor_gets_each_chunk_of_both_machines_or_of_its_own():
    def chunks(sizes, fatal_move=None):
        job = Simulation(sizes, [0.5, 0.5], lambda rank: (1, 1), seed=1, min_workers=1)
        strike = at_move(job, fatal_move, lambda: job.kill(job.workers[1:]))
        return job, np.split(train(job, model, strike)[0]["rotated", 0], range(4096, 40_000, 4096))

    model, mixtures = {"rotated": STATELESS["rotated"]}, 0
    (calm, both), (_, own) = chunks((1, 1)), chunks((1,))
    for move in range(0, calm.moves // 2, 3):
        found = chunks((1, 1), move)[1]
        is_of_both = list(map(np.array_equal, found, both))
        assert all(np.logical_xor(is_of_both, list(map(np.array_equal, found, own)))), move
        mixtures += len(set(is_of_both)) == 2
    assert mixtures
