"""The native core in real jobs, with several connections and I/O threads."""

import pytest
from processes import psrt_run, script
from verdicts import Verdicts, checks_in, shared_job

WIDE = {"PSRT_CONNECTIONS": 3, "PSRT_SERVER_IO_THREADS": 2, "BYTEPS_ENABLE_IPC": 0}
JOBS = {"2 machines of 2 ranks": {"local_size": 2}, "encrypted": {"local_size": 1, "PSRT_ENCRYPT": 1}}


@pytest.fixture(scope="module", params=JOBS)
def job(request):
    def start(folder):
        shape = JOBS[request.param]
        done = psrt_run(script("core_checks.py", folder), check=False, **WIDE, **shape)
        return Verdicts(folder, 2 * shape["local_size"], done.stdout + done.stderr, done.returncode)

    return shared_job(request, start)


@pytest.mark.parametrize("check", checks_in("core_checks.py"))
def test_core(job, check):
    job.assert_passed(check)


def test_the_highest_verbosity_logs_every_message():
    done = psrt_run(script("engine_loop.py", 1), PS_VERBOSE=2)
    assert all(f"psrt: sending {kind} with" in done.stdout + done.stderr for kind in ("Push", "Result"))
