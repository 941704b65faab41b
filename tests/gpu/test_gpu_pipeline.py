"""The GPU pipeline on the simulated device: streams that run as late as they may, and Gloo in NCCL's place."""

import os
import re
import signal
import sys
import sysconfig
from pathlib import Path

import pytest
from processes import BIN, Cluster, Role, psrt_run, run, script
from verdicts import Verdicts, checks_in, on_machines_of_2_and_1

ROOT = Path(__file__).parents[2]
CHECKS = checks_in("gpu_checks.py")


@pytest.fixture(scope="module")
def unequal_machines(tmp_path_factory, shim_library):
    folder = tmp_path_factory.mktemp("gpu")
    return on_machines_of_2_and_1(folder, script("gpu_checks.py", folder), SHIM_LIBRARY=shim_library)


@pytest.mark.slow
@pytest.mark.parametrize("check", CHECKS)
def test_on_unequal_machines(unequal_machines, check):
    unequal_machines.assert_passed(check)


@pytest.mark.slow
@pytest.mark.parametrize(("machines", "local_size"), [(2, 2), (1, 3), (1, 1)])
def test_on_equal_machines(machines, local_size, tmp_path, shim_library):
    command = script("gpu_checks.py", tmp_path)
    variables = {"check": False, "SHIM_LIBRARY": shim_library, "PSRT_TIMEOUT": 60}
    if machines > 1:
        done = psrt_run(command, machines, 1, local_size, **variables)
    else:
        done = run(
            [BIN / "bpslaunch", *command],
            DMLC_ROLE="worker",
            DMLC_NUM_WORKER=1,
            BYTEPS_LOCAL_SIZE=local_size,
            **variables,
        )
    verdicts = Verdicts(tmp_path, machines * local_size, done.stdout + done.stderr, done.returncode != 0)
    for check in CHECKS:
        verdicts.assert_passed(check)


@pytest.mark.slow
def test_a_death_inside_a_collective_ends_the_other_rank_with_an_error(tmp_path, shim_library):
    with Cluster(tmp_path, workers=1, BYTEPS_LOCAL_SIZE=2, SHIM_LIBRARY=shim_library) as cluster:
        ranks = [
            Role(script("gpu_death.py"), {**cluster.variables, "BYTEPS_LOCAL_RANK": rank}, tmp_path / f"{rank}.log")
            for rank in range(2)
        ]
        cluster.roles += ranks
        assert [rank.wait() for rank in ranks] == [1, -signal.SIGKILL], ranks[0].output
    assert re.search(r"PeerLostError: .*rank 1", ranks[0].output)


@pytest.mark.slow
def test_payloads_are_sent_again_after_a_servers_death(tmp_path, shim_library):
    with Cluster(tmp_path, servers=2, SHIM_LIBRARY=shim_library, PSRT_TIMEOUT=60) as cluster:
        cluster.start("scheduler"), cluster.start("server")
        victim = cluster.start("server").process
        for worker in [cluster.worker(machine, script("gpu_failover.py", victim.pid)) for machine in range(2)]:
            assert worker.wait() == 0, worker.output
        assert victim.wait(10) == -signal.SIGKILL


@pytest.mark.long
@pytest.mark.timeout(900)  # it compiles psrt first
def test_gpu_check_runs_on_the_simulated_device(shim_library, tmp_path):
    """On a Python that has this one's packages, but not its editable psrt."""
    command = ["make", "gpu-check", f"PYTHON={Path(sys.executable).resolve()}", f"OPTIONS=--library {shim_library}"]
    command.append(f"WHEELS={tmp_path}")  # the checkout's may be for another machine
    output = run(command, cwd=ROOT, PATH=f"{BIN}:{os.environ['PATH']}", PYTHONPATH=sysconfig.get_path("purelib")).stdout
    assert (ROOT / "build/gpu-check/psrt/csrc/cuda/kernels.cu").exists()
    assert "SIMULATED" in output and "torch.topk" in output
    assert output.count("passed: ") == 5 and output.count("skipped: ") == 4
    assert all(f"| {name} | " in output for name in ("fp16", "thc", "threshold", "randomk"))
