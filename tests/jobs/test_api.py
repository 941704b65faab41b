"""The public API, in a job of one and on machines of unequal size."""

import pytest
from processes import run, script
from verdicts import Verdicts, checks_in, on_machines_of_2_and_1, shared_job


@pytest.fixture(scope="module", params=[pytest.param("alone", marks=pytest.mark.slow), "machines of 2 and 1"])
def job(request):
    def start(folder):
        command = script("api_checks.py", folder)
        if request.param == "alone":
            done = run(command, check=False)
            return Verdicts(folder, 1, done.stderr, done.returncode)
        return on_machines_of_2_and_1(folder, command, PSRT_COMPRESSION="bf16")

    return shared_job(request, start)


@pytest.mark.parametrize("check", checks_in("api_checks.py"))
def test_api(job, check):
    job.assert_passed(check)
