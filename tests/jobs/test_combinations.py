"""Every pair of features gives one process's weights on all ranks, or is refused before the first step."""

import contextlib
import functools
import itertools
import json
import multiprocessing
import time

import combination_run as run
import combinations
import pytest
import torch
from combinations import PLAIN, REFUSALS, name_of
from processes import Cluster

LOST_RESIDUAL = {**PLAIN, "pace": "first_k", "codec": "topk", "parameters": "unused"}
# A model that is sharded over all ranks goes with few features, so it has them all at once.
_OVER_ALL = {**PLAIN, "sharded": "over_all", **dict.fromkeys(["accumulation", "clipping", "scaler", "resume"], True)}
_OVER_ALL |= {"parameters": "frozen", "server_death": True, "scheduler_death": True}
OVER_ALL = [
    {**_OVER_ALL, "attach": attach, "codec": codec}
    for attach, codec in [("hook", "none"), ("adopted", "rotate"), ("adopted", "fp16"), ("hook", "auto")]
]
CASES = [*combinations.covering_cases(), LOST_RESIDUAL]
# torch's DDP is refused only once the ranks change.
LATE = [{**PLAIN, "attach": "hook", "newcomer": True}, {**PLAIN, "attach": "hook", "join": True, "worker_death": True}]
REFUSED = [(case, refusal.error) for refusal in REFUSALS for case in refusal.cases() if case not in LATE]
REFUSED += [
    ({**PLAIN, "attach": attach, "pace": "local_steps", "pace_on_optimizer": True}, "averages gradients in lockstep")
    for attach in ("ddp", "hook")
]
ROUNDING = 1e-5
# A round's squared error over its squared norm, without feedback. thc also rounds the zeros of idle workers.
SQUARED_ERRORS = {"fp16": 2**-21, "thc": 0.25, "rotate": 0.28, "auto": 0.28}
ONE_BIT = 1.47  # of rotate:bits=1, which pace="auto" may choose
STEPS_IN_A_ROUND = {"local_steps": 2, "streaming": 2, "quorum": 3, "auto_pace": run.STEPS}  # of one worker, at most


@pytest.fixture(scope="module")
def forks():
    context = multiprocessing.get_context("forkserver")
    slow_imports = "torch._dynamo", "torch.distributed.checkpoint.state_dict", "torch.distributed.fsdp"
    context.set_forkserver_preload(["psrt.torch", *slow_imports])
    return context


def ranks_of(case, machines):
    return list(itertools.product(machines, range(run.SHARDS if case["sharded"] else 1)))


@contextlib.contextmanager
def started(case, folder, forks, task, machines):
    variables = {"BYTEPS_MIN_COMPRESS_BYTES": 0, "PSRT_TIMEOUT": 40, "PSRT_REPLICA_CHECK": "error"}
    variables |= {"PSRT_REPLICA_CHECK_STEPS": 1, "PSRT_CODEC_CHECK_STEPS": 2, "BYTEPS_PARTITION_BYTES": 16384}
    if case["worker_death"] or case["newcomer"]:
        variables["PSRT_MIN_WORKERS"] = 2
    with Cluster(folder, workers=3, servers=2, **variables) as cluster:
        server, _, scheduler = (cluster.start(role) for role in ("server", "server", "scheduler"))
        workers = {}
        try:
            for machine, rank in ranks_of(case, machines):
                own = {"DMLC_ROLE": "worker", "DMLC_WORKER_ID": machine, "DMLC_NUM_WORKER": max(3, machine + 1)}
                if case["sharded"]:
                    own |= {"BYTEPS_LOCAL_RANK": rank, "BYTEPS_LOCAL_SIZE": run.SHARDS}
                texts = {name: str(value) for name, value in (cluster.variables | own).items()}
                workers[machine, rank] = forks.Process(
                    target=run.work, args=(task, machine, folder, (server.process.pid, scheduler.process.pid), texts)
                )
                workers[machine, rank].start()
            yield workers
        finally:
            for worker in workers.values():
                worker.kill()
                worker.join()


def logs_in(folder):
    return "\n".join(f"{log.name}: {log.read_text()[-2500:]}" for log in sorted(folder.glob("*.log")))


def training(case, folder, forks):
    machines = (*run.FOUNDERS, *[run.NEWCOMER] * case["newcomer"])
    return started(case, folder, forks, functools.partial(run.train, case), machines)


def noise_of(case, steps):
    """The norm of a codec's summed errors, for a matrix with a column for each step's part in the result.

    Rounds err independently, and workers' changes are about orthogonal, so with n steps of a worker in a round:
    noise ** 2 <= squared error * n * sum(|step| ** 2). A quarter is added for "about".
    """
    is_free = case["codec"] == "auto" and case["pace"] == "auto_pace"
    squared_error = ONE_BIT if is_free else SQUARED_ERRORS.get(case["codec"], 0)
    return 1.25 * (squared_error * STEPS_IN_A_ROUND.get(case["pace"], 1)) ** 0.5 * steps.norm()


def assert_whole_rounds(case, shares, slack, total_slack, counts):
    """Each step was applied once, as part of a mean."""
    assert (shares + slack > 1 / len(shares) / 4).all() and (shares - slack <= 1).all(), shares
    if len(shares) == sum(len(active) for _, active in run.batches(case)):  # or some steps left the tensor unused
        total = shares.sum().item()
        if case["pace"] == "first_k":
            assert abs(total - counts["rounds"]) < total_slack, counts
        else:  # at each finish(), a late worker's last steps may count as one more
            assert abs(total - round(total)) < total_slack
            assert total - total_slack < counts["job_steps"] + counts["finishes"] * (len(run.FOUNDERS) - 1), counts


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=[pytest.mark.slow] * bool(i)) for i, case in enumerate(CASES + OVER_ALL)],
    ids=name_of,
)
def test_a_combination_matches_one_process(case, tmp_path, forks):
    survivors = ranks_of(case, run.members_at(case, run.STEPS))
    with training(case, tmp_path, forks) as workers:
        deadline = time.monotonic() + 100
        for survivor in survivors:
            workers[survivor].join(max(0, deadline - time.monotonic()))
            assert workers[survivor].exitcode == 0, logs_in(tmp_path)
    (weights, counts), *others = (torch.load(tmp_path / f"{machine}.{rank}.pt") for machine, rank in survivors)
    torch.testing.assert_close([other for other, _ in others], [weights] * len(others), rtol=0, atol=0)
    lone_steps, in_lockstep = list(run.lone_steps(case)), run.in_lockstep(case)
    starts, shards = run.Model(case).state_dict(), run.SHARDS if case["sharded"] else 1
    for name, shard in itertools.product(starts, range(shards)):  # a machine's shards may miss different rounds
        places = torch.arange(starts[name].numel()).chunk(shards)[shard]
        start, end, lockstep_end = (w[name].double().flatten()[places] for w in (starts, weights, in_lockstep))
        change = end - start
        used = [(share, changes[name][places]) for share, changes in lone_steps if changes[name].any()]
        if not used:
            assert not change.any(), name
            continue
        shares, steps = torch.tensor([s for s, _ in used]).double(), torch.stack([step for _, step in used], 1)
        if case["pace"] in run.STRAGGLING:  # timing sets each step's share, so solve for them
            solver = torch.linalg.pinv(steps, rtol=1e-6)
            shares = solver @ change
        right = steps @ shares if case["pace"] else lockstep_end - start
        noise = noise_of(case, steps * shares) if starts[name].dim() > 1 else 0  # vectors are not compressed
        five_sigma = 5 * noise / right.count_nonzero().sqrt() + ROUNDING * right.norm()  # in any one direction
        error = (change - right).norm() / right.norm()
        assert error < noise / right.norm() + ROUNDING, f"{name} is {error:.2%} off"
        if case["pace"] in run.STRAGGLING:
            slacks = five_sigma * solver.norm(dim=1), five_sigma * solver.sum(0).norm()
            assert_whole_rounds(case, shares, *slacks, counts)
        else:
            assert abs((change - right).dot(right)) / right.norm() < five_sigma, name


@pytest.fixture(scope="module")
def errors_in(forks, tmp_path_factory):
    """Refusals share a job if they need the same kind. Adoption looks at PSRT_MIN_WORKERS only once in a process."""

    @functools.cache
    def errors_in(**kind):
        folder, cases = tmp_path_factory.mktemp("refusals"), [c for c, _ in REFUSED if kind.items() <= c.items()]
        with started(kind, folder, forks, functools.partial(run.collect_errors, cases), run.FOUNDERS) as workers:
            deadline = time.monotonic() + 60
            for worker in workers.values():
                worker.join(max(0, deadline - time.monotonic()))
        paths = [folder / f"{machine}.{rank}.json" for machine, rank in workers]
        return [json.loads(path.read_text()) if path.exists() else {} for path in paths], logs_in(folder)

    return errors_in


@pytest.mark.slow
@pytest.mark.parametrize(("case", "error"), [pytest.param(case, error, id=name_of(case)) for case, error in REFUSED])
def test_a_combination_is_refused_with_the_reason(case, error, errors_in):
    by_rank, logs = errors_in(**{feature: case[feature] for feature in ("sharded", "worker_death", "newcomer")})
    for errors in by_rank:
        assert name_of(case) in errors, logs
        assert error in errors[name_of(case)]
        assert errors[name_of(case)].startswith("SetupError") or error in ("'SparseCPU' backend", "distributed already")


@pytest.mark.slow
@pytest.mark.parametrize("case", LATE, ids=name_of)
def test_a_combination_is_refused_when_the_ranks_change(case, tmp_path, forks):
    (error,), refused = [r.error for r in REFUSALS if r.covers(case)], run.NEWCOMER if case["newcomer"] else 0
    with training(case, tmp_path, forks) as workers:
        workers[refused, 0].join(30)
        assert workers[refused, 0].exitcode == 1, logs_in(tmp_path)
        assert not case["newcomer"] or all(workers[machine, 0].is_alive() for machine in run.FOUNDERS)
    assert error in (tmp_path / f"worker{refused}.log").read_text(), logs_in(tmp_path)


def test_the_cases_cover_every_pair_that_is_not_refused():
    assert set(combinations.allowed_pairs()) == set().union(*map(combinations.pairs_in, CASES))


def test_the_manual_has_the_table():
    assert combinations.MANUAL.read_text() == combinations.manual(), "run python tests/support/combinations.py"
