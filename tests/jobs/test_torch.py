"""DDP, the optimizer wrappers and the torch.distributed backend, in jobs of each shape."""

import functools

import pytest
from processes import BIN, psrt_run, run, script
from verdicts import Verdicts, checks_in, on_machines_of_2_and_1, shared_job

# The backend's checks end by replacing the default group, so they come last.
EVERYWHERE = ["ddp_checks.py", "optimizer_checks.py", "gradient_checks.py", "state_checks.py", "backend_checks.py"]
SCRIPTS = {
    "alone": EVERYWHERE,
    "2 machines": EVERYWHERE,
    "2 machines, for priorities": ["priority_checks.py"],
    "machines of 2 and 1": [name for name in EVERYWHERE if name != "state_checks.py"],
    "machines of 2 and 1, for state": ["state_checks.py"],
    "a machine of 2": EVERYWHERE,
}
QUICK = "machines of 2 and 1"


def start(shape, folder):
    command = script("torch_checks.py", folder, *SCRIPTS[shape])
    if shape == "alone":
        done = run(command, check=False)
        return Verdicts(folder, 1, done.stderr, done.returncode)
    if shape.startswith("machines of 2 and 1"):
        return on_machines_of_2_and_1(folder, command)
    narrow = {"BYTEPS_PARTITION_BYTES": 65536, "BYTEPS_SCHEDULING_CREDIT": 2}  # so that gradients queue
    if shape.startswith("2 machines"):
        done = psrt_run(command, check=False, PSRT_TIMEOUT=60, **narrow)
    else:
        one_machine = {"DMLC_ROLE": "worker", "DMLC_NUM_WORKER": 1, "BYTEPS_LOCAL_SIZE": 2}
        done = run([BIN / "bpslaunch", *command], check=False, PSRT_TIMEOUT=60, **one_machine)
    return Verdicts(folder, 2, done.stdout + done.stderr, done.returncode)


@pytest.fixture(scope="module")
def jobs(request):
    return {shape: shared_job(request, functools.partial(start, shape), shape=shape) for shape in SCRIPTS}


@pytest.mark.parametrize(
    ("shape", "check"),
    [
        pytest.param(shape, check, marks=[] if shape == QUICK else [pytest.mark.slow])
        for shape, names in SCRIPTS.items()
        for name in names
        for check in checks_in(name)
    ],
)
def test_torch(jobs, shape, check):
    jobs[shape].assert_passed(check)
