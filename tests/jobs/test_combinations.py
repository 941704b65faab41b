"""Every pair of features gives one process's weights on all ranks, or is refused before the first step."""

import contextlib
import itertools
import multiprocessing
import time

import combination_run as run
import combinations
import pytest
import torch
from combinations import REFUSALS, name_of
from processes import Cluster

# Without a death, which would excuse a lost residual.
LOST_RESIDUAL = {**combinations.PLAIN, "pace": "first_k", "codec": "topk", "parameters": "unused"}
CASES = [*combinations.covering_cases(), LOST_RESIDUAL]
UNBIASED = ("rotate", "thc", "auto")


@pytest.fixture(scope="module")
def forks():
    context = multiprocessing.get_context("forkserver")
    slow_imports = "torch._dynamo", "torch.distributed.checkpoint.state_dict", "torch.distributed.fsdp"
    context.set_forkserver_preload(["psrt.torch", *slow_imports])
    return context


def ranks_of(case, machines):
    return list(itertools.product(machines, range(run.SHARDS if case["sharded"] else 1)))


@contextlib.contextmanager
def started(case, folder, forks):
    variables = {"BYTEPS_MIN_COMPRESS_BYTES": 0, "PSRT_TIMEOUT": 40, "PSRT_REPLICA_CHECK": "error"}
    variables |= {"PSRT_REPLICA_CHECK_STEPS": 1, "PSRT_CODEC_CHECK_STEPS": 2, "BYTEPS_PARTITION_BYTES": 16384}
    if case["worker_death"] or case["newcomer"]:
        variables["PSRT_MIN_WORKERS"] = 2
    with Cluster(folder, workers=3, servers=2, **variables) as cluster:
        server, _, scheduler = (cluster.start(role) for role in ("server", "server", "scheduler"))
        workers = {}
        try:
            for machine, rank in ranks_of(case, (*run.FOUNDERS, *[run.NEWCOMER] * case["newcomer"])):
                own = {"DMLC_ROLE": "worker", "DMLC_WORKER_ID": machine, "DMLC_NUM_WORKER": max(3, machine + 1)}
                if case["sharded"]:
                    own |= {"BYTEPS_LOCAL_RANK": rank, "BYTEPS_LOCAL_SIZE": run.SHARDS}
                texts = {name: str(value) for name, value in (cluster.variables | own).items()}
                workers[machine, rank] = forks.Process(
                    target=run.work, args=(case, machine, folder, (server.process.pid, scheduler.process.pid), texts)
                )
                workers[machine, rank].start()
            yield workers
        finally:
            for worker in workers.values():
                worker.kill()
                worker.join()


def logs_in(folder):
    return "\n".join(f"{log.name}: {log.read_text()[-2500:]}" for log in sorted(folder.glob("*.log")))


def allowed_error(case):
    """Of a compressed tensor's whole change: in all, and along the right change."""
    if case["codec"] in ("none", "object"):
        return 1e-3, 1e-3
    if case["codec"] == "fp16":
        return 1e-2, 1e-3
    # A death loses residuals, and a newcomer or clipping changes their weight. They hold up to 4 of the 16 steps.
    if any(case[feature] for feature in ("server_death", "worker_death", "newcomer", "clipping")):
        return (0.3, 0.05) if case["codec"] in UNBIASED else (0.4, 0.25)
    return (0.3, 0.03) if case["codec"] in UNBIASED else (1e-3, 1e-3)


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.slow] * bool(i)) for i, case in enumerate(CASES)], ids=name_of
)
def test_a_combination_matches_one_process(case, tmp_path, forks):
    survivors = ranks_of(case, run.members_at(case, run.STEPS))
    with started(case, tmp_path, forks) as workers:
        deadline = time.monotonic() + 100
        for survivor in survivors:
            workers[survivor].join(max(0, deadline - time.monotonic()))
            assert workers[survivor].exitcode == 0, logs_in(tmp_path)
    weights, *others = (torch.load(tmp_path / f"{machine}.{rank}.pt") for machine, rank in survivors)
    torch.testing.assert_close(others, [weights] * len(others), rtol=0, atol=0)
    start, (in_all, along) = run.Model(case["parameters"]).state_dict(), allowed_error(case)
    for name, expected in run.reference(case).items():
        change, right = (weights[name] - start[name]).flatten(), (expected - start[name]).flatten()
        if not right.any():
            assert not change.any(), name
        elif expected.dim() == 1:
            assert (change - right).norm() / right.norm() < 1e-3, name
        else:
            assert (change - right).norm() / right.norm() < in_all, name
            assert abs(change.dot(right) / right.dot(right) - 1) < along, name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "error"), [pytest.param(c, r.error, id=name_of(c)) for r in REFUSALS for c in r.cases()]
)
def test_a_combination_is_refused_with_the_reason(case, error, tmp_path, forks):
    is_late = case["attach"] == "hook" and case["newcomer"]
    refused = run.NEWCOMER if is_late else 0, 0
    with started(case, tmp_path, forks) as workers:
        workers[refused].join(30)
        assert workers[refused].exitcode == 1, logs_in(tmp_path)
        assert not is_late or all(workers[machine, 0].is_alive() for machine in run.FOUNDERS)
    assert any(error in log.read_text() for log in tmp_path.glob("*.log")), logs_in(tmp_path)


def test_the_cases_cover_every_pair_that_is_not_refused():
    assert set(combinations.allowed_pairs()) == set().union(*map(combinations.pairs_in, CASES))


def test_the_manual_has_the_table():
    assert combinations.MANUAL.read_text() == combinations.manual(), "run python tests/support/combinations.py"
