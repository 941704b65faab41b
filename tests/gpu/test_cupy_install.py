"""What psrt says to install, for the CuPy that a user has."""

import subprocess
import sys

import pytest

from psrt.cuda import install


@pytest.mark.parametrize(
    ("installed", "commands"),
    [
        ([], ["install cupy-cuda13x"]),
        (["cupy_cuda13x"], []),
        (["cupy"], []),
        (["cupy_cuda12x"], ["uninstall -y cupy-cuda12x", "install cupy-cuda13x"]),
        (["cupy-cuda12x", "cupy-cuda13x"], ["uninstall -y cupy-cuda12x cupy-cuda13x", "install cupy-cuda13x"]),
    ],
)
def test_the_command_runs_this_pythons_pip(installed, commands, tmp_path, monkeypatch):
    for name in installed:
        (tmp_path / "cupy.py").touch()
        (folder := tmp_path / f"{name.replace('-', '_')}-14.0.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: 14.0\n")
    (python := tmp_path / "my python").write_text('#!/bin/sh\nshift 2; echo "$@"\n')
    python.chmod(0o755)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(tmp_path)]), patch.setattr(sys, "executable", str(python))
        patch.delitem(sys.modules, "cupy", raising=False)
        command = install.problem_with_cupy("13.0").partition("Run: ")[2]
    assert subprocess.run(command, shell=True, capture_output=True, text=True).stdout.splitlines() == commands
