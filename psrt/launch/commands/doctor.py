"""psrt doctor. Imports nothing that it checks until it checks it, so that it can report a broken installation."""

import argparse
import importlib
import importlib.util
import os
import platform
import socket
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import psrt
from psrt import config
from psrt.errors import SetupError
from psrt.foreign_launchers import detect
from psrt.launch.workers import SHIM_FOLDER
from psrt.transport import addresses

_PROBE_SECONDS = 3.0
_ZMTP_SIGNATURE = b"\xff"  # the first byte that a ZeroMQ socket sends


class Finding(NamedTuple):
    subject: str
    text: str
    level: str = ""  # "warning" or "error"


def _versions() -> Iterator[Finding]:
    yield Finding("psrt", f"{psrt.__version__} in {os.path.dirname(psrt.__file__)}")
    yield Finding("Python", f"{platform.python_version()} at {sys.executable}, on {platform.platform()}")
    yield Finding("cores", f"{len(os.sched_getaffinity(0))} usable of {os.cpu_count()}")
    yield Finding("byteps shim", SHIM_FOLDER)


def _simd() -> Iterator[Finding]:
    native = importlib.import_module("psrt._native")
    yield Finding("SIMD", f"{native.simd_level()} (this CPU runs {', '.join(native.simd_levels())})")


def _library(name: str, module: str) -> Iterator[Finding]:
    yield Finding(name, importlib.import_module(module).__version__)


def _torch() -> Iterator[Finding]:
    if not importlib.util.find_spec("torch"):
        yield Finding("torch", "not installed: this machine can be a server or the scheduler, but not a worker")
        return
    import torch

    importlib.import_module("psrt.torch")
    yield Finding("torch", torch.__version__)
    if torch.cuda.is_available():
        names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
        yield Finding("CUDA", f"{torch.version.cuda}, with {', '.join(names)}")
    else:
        yield Finding("CUDA", f"{torch.version.cuda}, but no usable GPU" if torch.version.cuda else "not in this torch")
    has_nccl = torch.distributed.is_nccl_available()
    yield Finding("NCCL", ".".join(map(str, torch.cuda.nccl.version())) if has_nccl else "not in this torch")


def _cupy() -> Iterator[Finding]:
    installed = importlib.util.find_spec("cupy")
    yield Finding("CuPy", importlib.import_module("cupy").__version__ if installed else "not installed")


def _kernels() -> Iterator[Finding]:
    """The check that a job makes before it uses them."""
    if not importlib.util.find_spec("torch"):
        return
    import torch

    from psrt.cuda import install, self_check
    from psrt.cuda.device import NoKernels
    from psrt.cuda.ring import PinnedRing
    from psrt.torch._runtime import residents

    if not torch.cuda.is_available():  # as on a login node
        problem = torch.version.cuda and install.problem_with_cupy(torch.version.cuda)
        yield Finding("kernels", problem, "warning") if problem else Finding("kernels", "not checked: no usable GPU")
        return
    try:
        (device := residents.open_device(torch.device("cuda", 0))).load_kernels()
    except NoKernels as reason:
        yield Finding("kernels", f"the CPUs will do the codecs' work, since {reason}", "warning")
        return
    ring = PinnedRing(device, 2, 1 << 20)
    faults = [self_check.fault_of(ring, spec, dtype) for spec, dtype in self_check.ONE_OF_EACH_KIND]
    for fault in filter(None, faults):
        yield Finding("kernels", fault, "error")
    if not any(faults):
        yield Finding("kernels", f"{len(faults)} samples agree with the CPU, on GPU 0")


def _variables() -> Iterator[Finding]:
    for name, likely in config.unknown_variables(os.environ).items():
        yield Finding(name, "psrt has no such variable" + (f"; did you mean {likely}?" if likely else ""), "warning")
    settings = config.parse(os.environ)
    for name in settings.unused:
        yield Finding(name, config.WITHOUT_EFFECT.get(name) or "has no effect in psrt")
    for name, field in config.VARIABLES.items():
        if name in settings.given:
            yield Finding(name, config.shown(name, getattr(settings, field.name)))
    if settings.describes_a_job:
        config.check_job(settings)
        servers = f"{settings.servers} server(s)" if settings.uses_servers or settings.role != "worker" else "no server"
        yield Finding("job", f"{settings.role} in a job of {settings.machines} worker machine(s) and {servers}")
    elif launch := detect(os.environ):
        yield Finding("job", f"rank {launch.rank} of {launch.size}, meeting at {launch.host}:{launch.port}")
    else:
        yield Finding("job", "no variable describes one, so a script runs as a job of one")
    if "PSRT_COMPRESSION" in settings.given:
        importlib.import_module("psrt.planner.setting").check_setting(settings.compression)


def _scheduler() -> Iterator[Finding]:
    try:
        settings = config.parse(os.environ)
    except SetupError:  # reported with the variables
        return
    if not (settings.scheduler_host and settings.scheduler_port):
        return
    where = addresses.host_port(settings.scheduler_host, settings.scheduler_port)
    try:
        address = addresses.resolve(settings.scheduler_host)
        yield Finding("own address", addresses.advertised_address(settings, address))
        with socket.create_connection((address, settings.scheduler_port), _PROBE_SECONDS) as connection:
            try:
                greeting = connection.recv(1)
            except OSError:
                greeting = b""
    except ConnectionRefusedError:
        yield Finding("scheduler", f"nothing listens at {where}; roles wait for it to start", "warning")
    except OSError as error:
        yield Finding("scheduler", f"cannot reach {where}: {error.strerror or error}", "error")
    else:
        if greeting == _ZMTP_SIGNATURE:
            yield Finding("scheduler", f"answers at {where}")
        else:
            yield Finding("scheduler", f"what listens at {where} does not answer as a scheduler", "error")


_CHECKS: dict[str, Callable[[], Iterator[Finding]]] = {
    "psrt": _versions,
    "native module": _simd,
    "NumPy": lambda: _library("NumPy", "numpy"),
    "pyzmq": lambda: _library("pyzmq", "zmq"),
    "msgpack": lambda: _library("msgpack", "msgpack"),
    "torch": _torch,
    "kernels": _kernels,
    "CuPy": _cupy,
    "variables": _variables,
    "scheduler": _scheduler,
}


def _findings() -> Iterator[Finding]:
    for subject, check in _CHECKS.items():
        try:
            yield from check()
        except SetupError as error:
            yield Finding(subject, str(error), "error")
        except Exception as error:  # a broken library can raise anything on import
            yield Finding(subject, f"{type(error).__name__}: {' '.join(str(error).split())}", "error")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 1 if it finds an error, and with 0 if it finds only warnings."


def run(options: argparse.Namespace) -> int:
    failed = False
    for subject, text, level in _findings():
        print(f"{subject:<19} {f'{level}: ' if level else ''}{text}", flush=True)
        failed |= level == "error"
    return int(failed)
