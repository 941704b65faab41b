"""Runs a script as `python` would, in the fresh interpreter that `psrt exec` has become."""

import _socket
import atexit
import builtins
import importlib.machinery
import io
import os
import pkgutil
import runpy
import sys
import types
from typing import Any, cast

import psrt_autoload
from psrt_autoload import OUTCOMES
from psrt_autoload.imports import when_imported


def _say_if_idle(outcomes: _socket.socket, pid: int) -> None:
    if (
        os.getpid() != pid
        or psrt_autoload.exit_code
        or hasattr(sys, "last_value")
        or os.environ.get("RANK", "0") != "0"
    ):
        return
    try:
        outcomes.recv(1, _socket.MSG_DONTWAIT)
    except BlockingIOError:
        from psrt import _exec

        _exec.say_nothing_was_found()


def _run(way: str, target: str) -> None:
    """In a `__main__` that lasts as long as the process, for threads and exit handlers that pickle its classes."""
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(module).update(__builtins__=builtins, __annotations__={})
    run_as_main = cast(Any, runpy)._run_module_as_main  # what `python -m` calls
    if way == "module":
        sys.path.insert(0, os.getcwd())
        return cast(None, run_as_main(target))
    path = os.path.abspath(target)
    if pkgutil.get_importer(path):  # a folder or an archive
        sys.path.insert(0, path)
        return cast(None, run_as_main("__main__", False))
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    vars(module).update(
        __file__=path, __cached__=None, __loader__=importlib.machinery.SourceFileLoader("__main__", path)
    )
    with io.open_code(path) as file:
        content = file.read()
    exec(pkgutil.read_code(io.BytesIO(content)) or compile(content, path, "exec"), vars(module))


def main() -> None:
    way, job, *sys.argv = sys.argv[1:]
    outcomes = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
    os.environ[OUTCOMES] = f"psrt-exec-{os.urandom(8).hex()}"
    outcomes.bind(f"\0{os.environ[OUTCOMES]}")
    atexit.register(outcomes.close)
    atexit.register(_say_if_idle, outcomes, os.getpid())
    # torch's entry point reaches the script's children too, but a script may turn that off.
    when_imported("torch", lambda _: psrt_autoload.after_torch_import())
    if job == "join":
        from psrt.launch.entry import exit_code_of
        from psrt.worker import early

        if failure := exit_code_of(early.join):
            psrt_autoload.exit_code = failure
            sys.exit(failure)
    try:
        _run(way, sys.argv[0])
    except SystemExit as ending:
        psrt_autoload.exit_code = ending.code
        raise
