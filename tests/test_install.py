"""psrt as users get it: installed outside the checkout."""

import re
import shutil
import sys
from pathlib import Path

import pytest
from processes import run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
ROOT = Path(__file__).parents[1]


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


@pytest.mark.parametrize("source", [wheel_from_sdist, git_url])
def test_the_demo_runs(source, tmp_path):
    venv = tmp_path / "venv"
    run([sys.executable, "-m", "venv", venv])
    run([venv / "bin/pip", "install", "--no-compile", "--constraint", ROOT / "constraints.txt", source(tmp_path)])
    done = run([venv / "bin/psrt", "demo", "--steps", "40"], cwd=tmp_path)
    before, after = map(float, re.search(r"held-out loss +(\S+) -> (\S+)", done.stdout).groups())
    assert after < 3 < 4 < before
    assert float(re.search(r"dense is \S+ MB \((\S+)x\)", done.stdout)[1]) > 12
    assert "100%" in done.stderr and "waiting for peers" in done.stdout
    shutil.rmtree(venv)
