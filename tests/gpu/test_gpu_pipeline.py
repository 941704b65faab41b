"""The GPU pipeline on the simulated device: streams that run as late as they may, and Gloo in NCCL's place."""

import functools
import os
import re
import signal
import sys
import sysconfig
from pathlib import Path

import pytest
import simulated
from processes import BIN, Cluster, Role, psrt_run, run, script
from verdicts import Verdicts, checks_in, on_machines_of_2_and_1, shared_job

from psrt.cuda.source import kernel_source

ROOT = Path(__file__).parents[2]
CHECKS = checks_in("gpu_checks.py")
# The script, the machines, the ranks on each, and whether they have the kernels.
EQUAL_MACHINES = {
    "2 x 2 without kernels": ("gpu_checks.py", 2, 2, False),
    "order on 2 x 2": ("gpu_order_checks.py", 2, 2, True),
    "traffic on 1 x 2": ("gpu_traffic_checks.py", 1, 2, True),
    "traffic on 1 x 8 without kernels": ("gpu_traffic_checks.py", 1, 8, False),
    "1 x 3": ("gpu_checks.py", 1, 3, True),
    "1 x 1": ("gpu_checks.py", 1, 1, True),
}
MARKS = dict.fromkeys(["traffic on 1 x 8 without kernels", "1 x 3", "1 x 1"], pytest.mark.long)


@pytest.fixture(scope="module")
def unequal_machines(request, shim_library):
    def start(folder):
        return on_machines_of_2_and_1(folder, script("gpu_checks.py", folder), SHIM_LIBRARY=shim_library)

    return shared_job(request, start)


@pytest.mark.slow
@pytest.mark.parametrize("check", CHECKS)
def test_on_unequal_machines(unequal_machines, check):
    unequal_machines.assert_passed(check)


@pytest.fixture(scope="module")
def equal_machines(request, shim_library):
    def start(name, machines, local_size, has_kernels, folder):
        command = script(name, folder)
        variables = {"check": False, "SHIM_LIBRARY": shim_library if has_kernels else "none", "PSRT_TIMEOUT": 60}
        if machines > 1 or name == "gpu_traffic_checks.py":
            done = psrt_run(command, machines, 1, local_size, BYTEPS_FORCE_DISTRIBUTED=1, LATE_SECONDS=4, **variables)
        else:
            one_machine = {"DMLC_ROLE": "worker", "DMLC_NUM_WORKER": 1, "BYTEPS_LOCAL_SIZE": local_size}
            done = run([BIN / "bpslaunch", *command], **one_machine, **variables)
        return Verdicts(folder, machines * local_size, done.stdout + done.stderr, done.returncode)

    return {
        shape: shared_job(request, functools.partial(start, *job), shape=shape) for shape, job in EQUAL_MACHINES.items()
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "check"),
    [
        pytest.param(shape, check, marks=MARKS.get(shape, []))
        for shape, (name, *_) in EQUAL_MACHINES.items()
        for check in checks_in(name)
    ],
)
def test_on_equal_machines(equal_machines, shape, check):
    equal_machines[shape].assert_passed(check)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [pytest.param(shape, marks=MARKS.get(shape, [])) for shape in EQUAL_MACHINES])
def test_a_job_says_once_that_it_lacks_the_kernels(equal_machines, shape):
    job, (name, _, _, has_kernels) = equal_machines[shape], EQUAL_MACHINES[shape]
    job.checks = checks_in(name)
    assert max(job.verdicts_of(check).output.count("CuPy is missing") for check in job.checks) == (not has_kernels)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "spec", "line"),
    [
        ("wrong", "topk", r"on rank \d the GPU decodes a sample of float32 for \w+ differently from the CPU"),
        ("launch", "thc", "on rank 1 the GPU's kernels for thc failed with RuntimeError: CUDA_ERROR_LAUNCH"),
    ],
)
def test_a_faulty_kernel_ends_in_the_cpus_weights_and_one_line(fault, spec, line, tmp_path, shim_library):
    if fault == "wrong":
        right = "  return deliver(job, block, x, sound);"
        assert right in kernel_source()
        shim_library = simulated.build(tmp_path, source=kernel_source().replace(right, f"x[3] *= 1.01f;{right}"))
    log = psrt_run(script("gpu_faulty.py", fault, spec), 2, 1, 2, SHIM_LIBRARY=shim_library, PSRT_TIMEOUT=60).stderr
    (said,) = re.findall(".*the CPUs do the codecs' work", log)
    assert re.search(f"{line}.*, so on all ranks", said)


@pytest.mark.slow
def test_a_death_inside_a_collective_ends_the_other_rank_with_an_error(tmp_path, shim_library):
    with Cluster(tmp_path, workers=1, BYTEPS_LOCAL_SIZE=2, SHIM_LIBRARY=shim_library) as cluster:
        ranks = [
            Role(script("gpu_death.py"), {**cluster.variables, "BYTEPS_LOCAL_RANK": rank}, tmp_path / f"{rank}.log")
            for rank in range(2)
        ]
        cluster.roles += ranks
        assert [rank.wait() for rank in ranks] == [1, -signal.SIGKILL], ranks[0].output
    assert re.search(r"PeerLostError: .*rank 1", ranks[0].output) and "finite: False" not in ranks[0].output


@pytest.mark.slow
def test_payloads_are_sent_again_after_a_servers_death(tmp_path, shim_library):
    with Cluster(tmp_path, servers=2, SHIM_LIBRARY=shim_library, PSRT_TIMEOUT=60) as cluster:
        cluster.start("scheduler"), cluster.start("server")
        victim = cluster.start("server").process
        for worker in [cluster.worker(machine, script("gpu_failover.py", victim.pid)) for machine in range(2)]:
            assert worker.wait() == 0, worker.output
        assert victim.wait(10) == -signal.SIGKILL


@pytest.mark.long
@pytest.mark.timeout(1200)  # it compiles psrt first
def test_gpu_check_runs_on_the_simulated_device(shim_library, tmp_path):
    """On a Python that has this one's packages, but not its editable psrt."""
    command = ["make", "gpu-check", f"PYTHON={Path(sys.executable).resolve()}", f"WHEELS={tmp_path}"]
    command.append(f"OPTIONS=--library {shim_library} --seconds 800 --report {tmp_path}/report")
    output = run(command, cwd=ROOT, PATH=f"{BIN}:{os.environ['PATH']}", PYTHONPATH=sysconfig.get_path("purelib")).stdout
    assert (ROOT / "build/gpu-check/psrt/csrc/cuda/kernels.cu").exists()
    assert "SIMULATED" in output and "auto chose" in (tmp_path / "report").read_text()
    assert output.count("passed: ") == 11 and output.count("skipped: ") == 4
    assert all(f"| {name} | " in output for name in ("fp16", "thc", "threshold", "randomk"))
