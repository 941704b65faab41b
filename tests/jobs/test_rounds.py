"""What rounds add up to, and how soon workers come and go between them."""

import re
import sys

import pytest
from processes import Cluster, eventually, psrt_run, script
from verdicts import Verdicts, checks_in, shared_job

pytestmark = pytest.mark.slow

A_FEW_STEPS = 15
LONG_PERIOD = """
import time, torch, psrt.torch as ps
from psrt.torch import elastic

ps.init()
model = torch.nn.Linear(4, 4)
optimizer = ps.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.01), pace=ps.LocalSteps(500))
state = elastic.State(model=model, optimizer=optimizer)
print("ready", flush=True)
try:
    while True:
        state.sync()
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        print("step among", ps.size(), flush=True)
        time.sleep(0.1)
finally:
    print("cleaned up", flush=True)
"""


@pytest.fixture(scope="module")
def job(request):
    def start(folder):
        command = script("torch_checks.py", folder, "round_checks.py")
        done = psrt_run(command, workers=4, check=False, PSRT_TIMEOUT=40, BYTEPS_MIN_COMPRESS_BYTES=0)
        return Verdicts(folder, 4, done.stdout + done.stderr, done.returncode)

    return shared_job(request, start)


@pytest.mark.parametrize("check", checks_in("round_checks.py"))
def test_rounds(job, check):
    job.assert_passed(check)


def sizes(role):
    """The job's size at each step so far."""
    return [int(size) for size in re.findall(r"step among (\d)", role.output)]


def within_a_few_steps(role, condition):
    start = len(sizes(role))
    eventually(lambda: condition() or len(sizes(role)) > start + A_FEW_STEPS)
    assert condition(), role.output[-3000:]


@pytest.fixture
def long_period(tmp_path):
    with Cluster(tmp_path, PSRT_MIN_WORKERS=1, PSRT_TIMEOUT=40) as cluster:
        workers = [cluster.worker(machine, [sys.executable, "-c", LONG_PERIOD]) for machine in range(2)]
        cluster.start("server"), cluster.start("scheduler")
        eventually(lambda: all(len(sizes(worker)) > 3 for worker in workers))
        yield cluster, *workers


def test_a_worker_leaves_on_sigterm_long_before_the_next_round(long_period):
    _, stayer, leaver = long_period
    leaver.child().terminate()
    within_a_few_steps(leaver, lambda: "cleaned up" in leaver.output)
    assert leaver.wait() == 143
    within_a_few_steps(stayer, lambda: sizes(stayer)[-1] == 1)


def test_a_newcomer_enters_long_before_the_next_round(long_period):
    cluster, founder, _ = long_period
    newcomer = cluster.worker(2, [sys.executable, "-c", LONG_PERIOD], DMLC_NUM_WORKER=3)
    eventually(lambda: "ready" in newcomer.output)
    within_a_few_steps(founder, lambda: sizes(newcomer))
    assert sizes(newcomer)[0] == 3 and len(sizes(founder)) < 500
