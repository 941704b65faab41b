"""FSDP2 over all ranks."""

import pytest
from processes import psrt_run, script
from verdicts import Verdicts, checks_in, on_machines_of_2_and_1, shared_job

pytestmark = pytest.mark.slow


@pytest.fixture(
    scope="module",
    params=["2+1", pytest.param("2x2", marks=pytest.mark.long), pytest.param("3x1", marks=pytest.mark.long)],
)
def job(request):
    def start(folder):
        command = script("full_sharding_checks.py", folder)
        if request.param == "2+1":
            return on_machines_of_2_and_1(folder, command, GLOO_SOCKET_IFNAME="lo")
        machines, ranks = map(int, request.param.split("x"))
        done = psrt_run(command, machines, machines, ranks, check=False, PSRT_TIMEOUT=60)
        return Verdicts(folder, machines * ranks, done.stdout + done.stderr, done.returncode)

    return shared_job(request, start)


@pytest.mark.parametrize("check", checks_in("full_sharding_checks.py"))
def test_full_sharding(job, check):
    job.assert_passed(check)
