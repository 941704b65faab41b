"""Whether the installed CuPy fits torch's CUDA, and the command that makes it."""

import importlib.metadata
import importlib.util
import re
import shlex
import sys


def _installed_builds() -> list[str]:
    """Those whose name says which CUDA they are for. conda's and a build from source do not."""
    names = {
        re.sub(r"[-_.]+", "-", (found.metadata["Name"] or "").lower()) for found in importlib.metadata.distributions()
    }
    return sorted(name for name in names if re.fullmatch(r"cupy-(cuda|rocm).+", name))


def _pip(*arguments: str) -> str:
    return shlex.join([sys.executable, "-m", "pip", *arguments])


def problem_with_cupy(cuda: str) -> str:
    """Empty if there is none. `cuda` is torch's version of it, such as "13.0"."""
    wanted, builds = f"cupy-cuda{cuda.partition('.')[0]}x", _installed_builds()
    if misfits := [build for build in builds if build != wanted]:
        # All builds install the same files, so removing one breaks the others.
        command = f"{_pip('uninstall', '-y', *builds)} && {_pip('install', wanted)}"
        return f"{misfits[0]} does not fit torch's CUDA {cuda}. Run: {command}"
    return "" if importlib.util.find_spec("cupy") else f"CuPy is missing. Run: {_pip('install', wanted)}"
