"""psrt exec"""

import argparse
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from typing import Any, cast

from psrt import _exec, config
from psrt.errors import SetupError
from psrt.planner.setting import check_pace, check_setting

# A fresh interpreter has imported nothing that reads a variable before the script can set it.
_PROGRAM = "import sys; sys.path[:] = filter(None, sys.path); from psrt_autoload.script import main; main()"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "psrt exec [--compression SPEC] [--pace PACE] (SCRIPT | -m MODULE) [ARGS...]"
    parser.epilog = "Put it after your launcher, as in `torchrun --nnodes 2 ... -m psrt exec train.py`."
    parser.add_argument(
        "--compression", metavar="SPEC", help="a codec, rules, a plan or auto (PSRT_COMPRESSION, or else auto)"
    )
    parser.add_argument(
        "--pace", help="local steps between machines: auto, a period such as 8, or a plan (PSRT_PACE, or else lockstep)"
    )
    parser.add_argument("-m", "--module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the script and its arguments")


def _script(name: str) -> str:
    found = name if os.path.exists(name) else shutil.which(name)
    if not found:
        hint = "" if name.endswith(".py") else f"; for a module, write `psrt exec -m {name}`"
        raise SetupError(f"there is no script {name!r}{hint}")
    if os.path.isfile(found):
        with open(found, "rb") as file:
            if re.match(rb"\x7fELF|#!.*\b(ba|da|z)?sh\b(?!\n'{3})", file.read(256)):
                raise SetupError(f"{name!r} is not a Python script: put `psrt exec` in front of the one that it runs")
    return found


def _module(name: str) -> str:
    sys.path[0] = os.getcwd()
    if not name.partition(".")[0] or not importlib.util.find_spec(name.partition(".")[0]):
        raise SetupError(f"there is no module {name!r}")
    return name


def run(options: argparse.Namespace) -> int:
    words = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not options.module and words and re.fullmatch(r"python[\d.]*", os.path.basename(words[0])):
        options.module = words[1:2] == ["-m"]
        words = words[1 + options.module :]
    settings = config.parse(os.environ)
    check_pace(options.pace or settings.pace, "--pace" if options.pace else "PSRT_PACE")
    if not words:
        raise SetupError("there is nothing to run: write `psrt exec train.py`, or `psrt exec -m MODULE`")
    command = [_module(words[0]) if options.module else _script(words[0]), *words[1:]]
    _exec.refuse_elasticity(settings)
    if options.compression is not None:
        check_setting(options.compression, "--compression")
    compression = options.compression or (settings.compression if "PSRT_COMPRESSION" in settings.given else "auto")
    check_setting(compression)
    os.environ.update({"PSRT_PACE": options.pace} if options.pace else {})
    os.environ.update({"PSRT_COMPRESSION": compression, _exec.VARIABLE: "1"})
    flags = cast(Any, subprocess)._args_from_interpreter_flags() + ["-u"] * getattr(sys.stdout, "write_through", False)
    stage = "module" if options.module else "script", "join" if settings.describes_a_job else "host"
    os.execv(sys.executable, [sys.executable, *flags, "-c", _PROGRAM, *stage, *command])
