"""The native core in real jobs, with several connections and I/O threads."""

import pytest
from processes import psrt_run, script
from verdicts import Verdicts, checks_in

WIDE = {"PSRT_CONNECTIONS": 3, "PSRT_SERVER_IO_THREADS": 2, "BYTEPS_ENABLE_IPC": 0}
JOBS = {"2 machines of 2 ranks": {"local_size": 2}, "encrypted": {"local_size": 1, "PSRT_ENCRYPT": 1}}


@pytest.fixture(scope="module", params=JOBS)
def verdicts(request, tmp_path_factory):
    folder, job = tmp_path_factory.mktemp("job"), JOBS[request.param]
    done = psrt_run(script("core_checks.py", folder), check=False, **WIDE, **job)
    return Verdicts(folder, 2 * job["local_size"], done.stdout + done.stderr, done.returncode)


@pytest.mark.parametrize("check", checks_in("core_checks.py"))
def test_core(verdicts, check):
    verdicts.assert_passed(check)


def test_the_highest_verbosity_logs_every_message():
    done = psrt_run(script("engine_loop.py", 1), PS_VERBOSE=2)
    assert all(f"psrt: sending {kind} with" in done.stdout + done.stderr for kind in ("Push", "Result"))
