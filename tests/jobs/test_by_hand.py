"""Scripts that reduce their gradients themselves, and ZeroRedundancyOptimizer."""

import sys

import pytest
from processes import SCRIPTS
from verdicts import checks_in, on_machines_of_2_and_1, shared_job

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def job(request):
    def start(folder):
        command = [
            sys.executable,
            "-m",
            "psrt",
            "exec",
            "--compression",
            "rotate",
            SCRIPTS / "by_hand_checks.py",
            folder,
        ]
        return on_machines_of_2_and_1(
            folder, list(map(str, command)), GLOO_SOCKET_IFNAME="lo", PSRT_REPLICA_CHECK="off"
        )

    return shared_job(request, start)


@pytest.mark.parametrize("check", checks_in("by_hand_checks.py"))
def test_by_hand(job, check):
    job.assert_passed(check)
