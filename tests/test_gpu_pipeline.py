"""The GPU pipeline on the simulated device: streams that run as late as they may, and Gloo in NCCL's place."""

import pytest
from processes import psrt_run, script
from verdicts import Verdicts, checks_in, on_machines_of_2_and_1

CHECKS = checks_in("gpu_checks.py")


@pytest.fixture(scope="module")
def unequal_machines(tmp_path_factory, shim_library):
    folder = tmp_path_factory.mktemp("gpu")
    return on_machines_of_2_and_1(folder, script("gpu_checks.py", folder), SHIM_LIBRARY=shim_library)


@pytest.mark.parametrize("check", CHECKS)
def test_on_unequal_machines(unequal_machines, check):
    unequal_machines.assert_passed(check)


@pytest.mark.slow
@pytest.mark.parametrize(("machines", "local_size"), [(2, 2), (1, 3), (1, 1)])
def test_on_equal_machines(machines, local_size, tmp_path, shim_library):
    command = script("gpu_checks.py", tmp_path)
    done = psrt_run(
        command, machines, machines - 1, local_size, check=False, SHIM_LIBRARY=shim_library, PSRT_TIMEOUT=60
    )
    verdicts = Verdicts(tmp_path, machines * local_size, done.stdout + done.stderr, done.returncode != 0)
    for check in CHECKS:
        verdicts.assert_passed(check)
