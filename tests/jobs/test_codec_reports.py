"""Whether a codec is hurting, as stats(), psrt status and the metrics report it."""

import pytest
from processes import free_port, script
from verdicts import checks_in, on_machines_of_2_and_1, shared_job

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def job(request):
    def start(folder):
        variables = {"PSRT_CODEC_CHECK_STEPS": 5, "PSRT_METRICS_PORT": free_port()}
        return on_machines_of_2_and_1(folder, script("codec_report_checks.py", folder), **variables)

    return shared_job(request, start)


@pytest.mark.parametrize("check", checks_in("codec_report_checks.py"))
def test_codec_reports(job, check):
    job.assert_passed(check)
