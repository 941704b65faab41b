"""The public API, in a job of one and on machines of unequal size."""

import pytest
from processes import run, script
from verdicts import Verdicts, checks_in, on_machines_of_2_and_1


@pytest.fixture(scope="module", params=[pytest.param("alone", marks=pytest.mark.slow), "machines of 2 and 1"])
def verdicts(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    command = script("api_checks.py", folder)
    if request.param == "alone":
        return Verdicts(folder, 1, run(command).stderr)
    return on_machines_of_2_and_1(folder, command, PSRT_COMPRESSION="bf16")


@pytest.mark.parametrize("check", checks_in("api_checks.py"))
def test_api(verdicts, check):
    verdicts.assert_passed(check)
