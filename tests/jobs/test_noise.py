"""What psrt does to keep a codec's noise out of Adam's state, and off pruned weights."""

import pytest
from processes import script
from verdicts import checks_in, on_machines_of_2_and_1, shared_job

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def job(request):
    return shared_job(request, lambda folder: on_machines_of_2_and_1(folder, script("noise_checks.py", folder)))


@pytest.mark.parametrize("check", checks_in("noise_checks.py"))
def test_noise(job, check):
    job.assert_passed(check)
