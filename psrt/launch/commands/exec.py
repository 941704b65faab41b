"""psrt exec"""

import argparse
import importlib.util
import os
import re
import runpy
import secrets
import select
import shutil
import socket
import sys
from typing import Any

from psrt import _exec, config, log
from psrt.errors import SetupError
from psrt.planner.setting import check_setting

_script_globals: list[dict[str, Any]] = []  # they live until exit, as under `python SCRIPT`


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "psrt exec [--compression SPEC] (SCRIPT | -m MODULE) [ARGS...]"
    parser.epilog = "Put it after your launcher, as in `torchrun --nnodes 2 ... -m psrt exec train.py`."
    parser.add_argument(
        "--compression", metavar="SPEC", help="a codec, rules, a plan or auto (PSRT_COMPRESSION, or else auto)"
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
    return os.path.abspath(found)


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
    if not words:
        raise SetupError("there is nothing to run: write `psrt exec train.py`, or `psrt exec -m MODULE`")
    options.command = [_module(words[0]) if options.module else _script(words[0]), *words[1:]]
    settings = config.parse(os.environ)
    _exec.refuse_elasticity(settings)
    if options.compression is not None:
        check_setting(options.compression, "--compression")
    compression = options.compression or (settings.compression if "PSRT_COMPRESSION" in settings.given else "auto")
    check_setting(compression)
    os.environ.update({"PSRT_COMPRESSION": compression, _exec.VARIABLE: f"psrt-exec-{secrets.token_hex(8)}"})
    log.configure(settings.log_level)
    if settings.describes_a_job:  # an unchanged script expects torchrun's variables
        from psrt.torch._runtime import lifecycle

        lifecycle.export_ranks()
    elif os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":  # torch would skip psrt's entry point
        importlib.import_module("psrt.torch")
    return 0


def hand_over(options: argparse.Namespace) -> None:
    """Whatever the script raises ends the process as it would without psrt."""
    target, sys.argv = options.command[0], options.command
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as outcomes:
        outcomes.bind(f"\0{os.environ[_exec.VARIABLE]}")
        try:
            if options.module:
                _script_globals.append(runpy.run_module(target, run_name="__main__", alter_sys=True))
            else:
                sys.path[0] = os.path.dirname(os.path.realpath(target))
                _script_globals.append(runpy.run_path(target, run_name="__main__"))
        except SystemExit as ending:
            if not ending.code:
                _say_if_idle(outcomes)
            raise
        _say_if_idle(outcomes)


def _say_if_idle(outcomes: socket.socket) -> None:
    if not select.select([outcomes], [], [], 0)[0] and os.environ.get("RANK", "0") == "0":
        log.logger.warning(_exec.NOTHING_FOUND)
