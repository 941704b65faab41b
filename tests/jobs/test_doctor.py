import re
import socket
import sys
from pathlib import Path

import pytest
from processes import BIN, Cluster, eventually, run

from psrt import _native


def doctor(*missing, **variables):
    """With the given modules made unimportable. Leaving torch out saves seconds."""
    program = f"import sys; sys.modules.update(dict.fromkeys({missing})); import psrt.__main__"
    done = run([sys.executable, "-c", program, "doctor"], check=False, **variables)
    assert "Traceback" not in done.stderr, done.stderr
    return done.returncode, re.sub(" +", " ", done.stdout)


def test_it_reports_the_installation():
    output = re.sub(" +", " ", run([BIN / "psrt", "doctor"]).stdout)
    assert f"\nSIMD {_native.simd_level()} " in output and "a job of one" in output
    assert all(re.search(rf"^{subject} \S", output, re.MULTILINE) for subject in ("torch", "CUDA", "NCCL", "CuPy"))
    assert "\nkernels " in output


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("", (0, "kernels 36 samples agree with the CPU")),
        ("device.refused_kernels.add('decode_rotate')", (1, "kernels error: the GPU's kernels for rotate failed")),
        ("torch.cuda.is_available = bool; torch.version.cuda = '12.8'", (0, "-m pip install cupy-cuda12x")),
        ("device.library = None", (0, "kernels warning: the CPUs will do the codecs' work, since CuPy is missing")),
    ],
)
@pytest.mark.slow
def test_it_checks_the_kernels_on_the_simulated_device(shim_library, fault, expected):
    program = "import rig, torch; device = rig.rig_for(0).device; torch.cuda.is_available = lambda: True"
    command = [sys.executable, "-c", f"{program}\n{fault}\nimport psrt.__main__", "doctor"]
    done = run(command, check=False, cwd=Path(__file__).parents[1] / "gpu", SHIM_LIBRARY=shim_library)
    assert done.returncode == expected[0] and expected[1] in re.sub(" +", " ", done.stdout), done.stdout + done.stderr


@pytest.mark.parametrize("module, subject", [("psrt._native", "native module"), ("zmq", "pyzmq"), ("numpy", "NumPy")])
def test_it_runs_in_a_broken_installation(module, subject):
    code, output = doctor("torch", module)
    assert code == 1 and f"\n{subject} error: ModuleNotFoundError" in output and "\njob " in output


def test_it_shows_parsed_variables_and_warns_of_misspelt_ones():
    typed = {"DMLC_NUM_WORKERS": 2, "DLMC_ROLE": "worker", "BYTEPS_COMPRESSION": "onebit", "PSRT_ZZZ": 1, "PS1": "$"}
    code, output = doctor("torch", **typed, PSRT_TIMEOUT="90s", BYTEPS_LOG_LEVEL="warn", DMLC_ENABLE_RDMA=1)
    assert code == 0 and output.count("warning: ") == 4
    assert re.findall(r"did you mean (\w+)", output) == ["PSRT_COMPRESSION", "DMLC_ROLE", "DMLC_NUM_WORKER"]
    assert all(line in output for line in ("PSRT_TIMEOUT 90.0\n", "LEVEL WARNING\n", "psrt has no RDMA"))


@pytest.mark.parametrize("name, value", [("DMLC_PS_ROOT_PORT", "http"), ("PSRT_COMPRESSION", "zip")])
def test_a_bad_variable_is_an_error(name, value):
    code, output = doctor("torch", **{name: value})
    assert code == 1 and output.count(f"error: {name}") == 1


def test_it_tries_the_scheduler_without_disturbing_it(tmp_path):
    with Cluster(tmp_path, DMLC_ROLE="server") as cluster:
        assert "scheduler warning: nothing listens" in doctor("torch", **cluster.variables)[1]
        with socket.create_server(("127.0.0.1", cluster.port)):
            code, output = doctor("torch", **cluster.variables)
            assert code == 1 and "does not answer as a scheduler" in output
        scheduler = cluster.start("scheduler")
        eventually(lambda: f"answers at 127.0.0.1:{cluster.port}" in doctor("torch", **cluster.variables)[1])
        assert scheduler.process.poll() is None and "error" not in scheduler.output
