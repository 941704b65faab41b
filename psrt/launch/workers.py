"""The command that worker processes run, and what each of them is told."""

import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from psrt.errors import SetupError
from psrt.launch.pinning import Cpus
from psrt.launch.supervisor import Command

SHIM_FOLDER = str(Path(__file__).parent / "shim")
LAUNCHED = "_PSRT_LAUNCHED"  # set in processes that a launcher has already dealt out, one for each device

_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)
_SHELL_SYNTAX = re.compile(r"[;&|<>`\n]+|\$\(|^\w+=")


def _split(text: str) -> list[str]:
    text = text.strip()
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise SetupError(f"cannot read the command {text!r}: {error}") from None
    if found := _SHELL_SYNTAX.search(_QUOTED.sub("-", text)):
        raise SetupError(
            f"the command has the shell syntax {found[0]!r}, but psrt runs no shell; "
            f"to use one, write: sh -c {shlex.quote(text)}"
        )
    return words


def command_line(words: list[str]) -> list[str]:
    """The user's command. One quoted string that names no program is split as a shell would, but never run by one."""
    words = words[1:] if words[:1] == ["--"] else words
    if len(words) == 1 and not shutil.which(words[0]) and not os.path.exists(words[0]):
        words = _split(words[0])
    if not words:
        raise SetupError("there is no command for the workers to run; add one, such as `python train.py`")
    return words


def worker_command(
    tag: str, arguments: Sequence[str], environ: Mapping[str, str], index: int, local_size: int, shares: Sequence[Cpus]
) -> Command:
    """For the `index`th of this host's worker processes, whose CPUs are `shares`."""
    environment = {**environ, "DMLC_ROLE": "worker", LAUNCHED: "1"}
    environment["BYTEPS_LOCAL_RANK"] = environment["LOCAL_RANK"] = str(index % local_size)
    environment["BYTEPS_LOCAL_SIZE"] = environment["LOCAL_WORLD_SIZE"] = str(local_size)
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [SHIM_FOLDER, environ.get("PYTHONPATH")]))
    if len(shares) > 1 and not environment.get("OMP_NUM_THREADS"):
        environment["OMP_NUM_THREADS"] = str(max(1, len(shares[index]) // shares.count(shares[index])))
    return Command(tag, arguments, environment, reads_input=index == 0, cpus=shares[index])
