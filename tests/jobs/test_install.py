"""psrt as users get it: installed outside the checkout."""

import re
import shutil
import sys
from pathlib import Path

import pytest
from processes import SCRIPTS, run

pytestmark = [
    pytest.mark.long,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba"),
]
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """It is built from the sdist."""
    folder = tmp_path_factory.mktemp("dist")
    run(["make", "wheel", f"DIST={folder}", f"PYTHON={sys.executable}"], cwd=ROOT)
    (built,) = folder.glob("psrt-*manylinux_2_28_*.whl")
    return built


def assert_the_demo_runs_without_a_compiler(prefix, wheel):
    alone = {"PATH": prefix / "bin", "cwd": prefix.parent}
    assert not any(shutil.which(compiler, path=alone["PATH"]) for compiler in ("c++", "g++", "clang++"))
    install = ["install", "--no-compile", "--only-binary=:all:", "--constraint", ROOT / "constraints.txt", wheel]
    run([prefix / "bin/python", "-m", "pip", *install], **alone)
    done = run([prefix / "bin/psrt", "demo", "--steps", "40"], **alone)
    before, after = map(float, re.search(r"held-out loss +(\S+) -> (\S+)", done.stdout).groups())
    assert after < 3 < 4 < before
    assert float(re.search(r"dense is \S+ MB \((\S+)x\)", done.stdout)[1]) > 12
    assert "100%" in done.stderr and "waiting for peers" in done.stdout


def test_the_wheel_in_a_fresh_venv(tmp_path, wheel):
    run([sys.executable, "-m", "venv", tmp_path / "venv"])
    assert_the_demo_runs_without_a_compiler(tmp_path / "venv", wheel)
    shutil.rmtree(tmp_path / "venv")


def test_the_wheel_on_conda_forges_python(tmp_path, wheel):
    """That Python has no os.memfd_create, and psrt shares memory with ranks and server."""
    python, version = tmp_path / "conda/bin/python", "python={}.{}".format(*sys.version_info)
    run(["micromamba", "create", "--yes", "--prefix", tmp_path / "conda", "--channel", "conda-forge", version, "pip"])
    assert_the_demo_runs_without_a_compiler(tmp_path / "conda", wheel)
    counts = ["--workers=2", "--local-size=2", "--servers=1"]
    done = run([python, "-m", "psrt", "run", *counts, "--", python, SCRIPTS / "ddp_step.py"], cwd=tmp_path)
    shared = [int(count) for count in re.findall(r"rank \d of 4 has the mean, and shared (\d+) bytes", done.stdout)]
    assert len(shared) == 4 and min(shared) > 0
    shutil.rmtree(tmp_path / "conda")
