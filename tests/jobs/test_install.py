"""psrt as users get it: installed outside the checkout."""

import re
import shutil
import sys
from pathlib import Path

import pytest
from processes import SCRIPTS, run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
ROOT = Path(__file__).parents[2]


def wheel_from_sdist(folder):
    run([sys.executable, "-m", "build", "--outdir", folder / "dist", ROOT])
    return next((folder / "dist").glob("*.whl"))


def git_url(folder):
    """Of a repository that holds the working tree, so that uncommitted changes are tested too."""
    repository = folder / "repository"
    for name in run(["git", "ls-files", "--cached", "--others", "--exclude-standard"], cwd=ROOT).stdout.splitlines():
        if (ROOT / name).is_file():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, repository / name)
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m."],
    ):
        run(["git", *command], cwd=repository)
    return f"git+{repository.as_uri()}"


def test_the_demo_runs_from_a_wheel_of_the_sdist(tmp_path):
    venv = tmp_path / "venv"
    run([sys.executable, "-m", "venv", venv])
    run(
        [
            venv / "bin/pip",
            "install",
            "--no-compile",
            "--constraint",
            ROOT / "constraints.txt",
            wheel_from_sdist(tmp_path),
        ]
    )
    done = run([venv / "bin/psrt", "demo", "--steps", "40"], cwd=tmp_path)
    before, after = map(float, re.search(r"held-out loss +(\S+) -> (\S+)", done.stdout).groups())
    assert after < 3 < 4 < before
    assert float(re.search(r"dense is \S+ MB \((\S+)x\)", done.stdout)[1]) > 12
    assert "100%" in done.stderr and "waiting for peers" in done.stdout
    shutil.rmtree(venv)


@pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba")
def test_two_machines_of_two_ranks_run_on_conda_forges_python(tmp_path):
    """Installed from a git URL. That Python has no os.memfd_create, and psrt shares memory with ranks and server."""
    python = tmp_path / "conda/bin/python"
    run(
        [
            "micromamba",
            "create",
            "--yes",
            "--prefix",
            tmp_path / "conda",
            "--channel",
            "conda-forge",
            "python=3.11",
            "pip",
        ]
    )
    run([python, "-m", "pip", "install", "--no-compile", "--constraint", ROOT / "constraints.txt", git_url(tmp_path)])
    counts = ["--workers=2", "--local-size=2", "--servers=1"]
    done = run([python, "-m", "psrt", "run", *counts, "--", python, SCRIPTS / "ddp_step.py"], cwd=tmp_path)
    shared = [int(count) for count in re.findall(r"rank \d of 4 has the mean, and shared (\d+) bytes", done.stdout)]
    assert len(shared) == 4 and min(shared) > 0
    shutil.rmtree(tmp_path / "conda")
