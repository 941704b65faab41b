"""Checks that share a job can each be picked, and fail, alone."""

import re
import sys
from pathlib import Path

import pytest
from processes import SCRIPTS, run

pytestmark = pytest.mark.slow

CHECKS = """
import glob, os, sys, time
from checks import eventually, run_checks

RANK = int(os.environ["DMLC_WORKER_ID"]) * 2 + int(os.environ["BYTEPS_LOCAL_RANK"])
assert os.environ["FAULT"] != "before"

def check_passes(): eventually(lambda: len(glob.glob(f"{sys.argv[1]}/*.verdicts")) == 3), time.sleep(0.2 * RANK)
def check_kills(): RANK == 0 and os.kill(os.getpid(), 9)
def check_fails(): 1 / 0 if RANK == 2 else time.sleep(600)
def check_hangs(): RANK == 1 and time.sleep(600)
def check_passes_too(): check_passes()

run_checks(globals(), RANK, seconds=5)
assert os.environ["FAULT"] != "after"
"""
TESTS = """
import sys
from pathlib import Path
import pytest
from processes import Cluster
from verdicts import shared_job, checks_in, verdicts_at_the_end

SCRIPT = Path(__file__).with_name("some_checks.py")

@pytest.fixture(scope="module")
def job(request):
    def start(folder):
        with Cluster(folder) as cluster:
            for machine, local_size in enumerate([2, 1]):
                cluster.worker(machine, [sys.executable, SCRIPT, folder], BYTEPS_LOCAL_SIZE=local_size)
            verdicts = verdicts_at_the_end(cluster, 3)
        print("began", *verdicts.begun)
        return verdicts
    return shared_job(request, start)

@pytest.mark.parametrize("check", checks_in(SCRIPT))
def test(job, check):
    job.assert_passed(check)
"""


@pytest.mark.parametrize(
    ("selection", "fault", "jobs", "failures"),
    [
        ("passes", "", ["passes passes_too"], []),
        ("check", "", ["passes kills", "fails", "hangs", "passes_too"], ["kills", "fails", "hangs"]),
        ("passes", "before", [""], ["passes", "passes_too"]),
        ("passes", "after", ["passes passes_too"], ["passes_too"]),
    ],
    ids=["selected checks", "failing checks", "a failure before them", "a failure after them"],
)
def test_which_checks_run_and_which_fail(selection, fault, jobs, failures, tmp_path):
    (tmp_path / "some_checks.py").write_text(CHECKS), (tmp_path / "test_some.py").write_text(TESTS)
    command = [sys.executable, "-m", "pytest", "-s", "--tb=no", f"--basetemp={tmp_path / 'jobs'}", "-k", selection]
    variables = {
        "PYTHONPATH": f"{SCRIPTS}:{Path(__file__).parents[1] / 'support'}",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1,
    }
    output = run(command, check=False, cwd=tmp_path, FAULT=fault, **variables).stdout.replace("check_", "")
    assert re.findall("began ?(.*)", output) == jobs, output
    assert re.findall(r"FAILED .*test\[(\w+)\]", output) == failures, output
