"""psrt launch, with the flags of BytePS's dist_launcher.py."""

import argparse
import os
import re
import shlex
import sys

from psrt.errors import SetupError
from psrt.launch.commands import count
from psrt.launch.hostfile import Host, parse_host, read_hostfile
from psrt.launch.remote_job import Ssh, run_remote_job
from psrt.launch.workers import command_line
from psrt.transport.addresses import is_loopback

_FORWARDED = ("BYTEPS_", "PSRT_", "PS_", "OMP_NUM_THREADS", "KMP_AFFINITY")
_SET_BY_LAUNCHER = {
    "DMLC_ROLE": "the hostfiles",
    "DMLC_WORKER_ID": "the worker hostfile",
    "DMLC_NUM_WORKER": "the worker hostfile",
    "DMLC_NUM_SERVER": "the server hostfile",
    "DMLC_PS_ROOT_URI": "--scheduler-ip",
    "DMLC_PS_ROOT_PORT": "--scheduler-port",
}


def _port(text: str) -> int:
    if count(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 1 to 65535")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "psrt launch -WH FILE [OPTION...] -- COMMAND..."
    add = parser.add_argument
    add("-WH", "--worker-hostfile", required=True, metavar="FILE", help="one [user@]host[:ssh_port] [slots=N] a line")
    add("-SH", "--server-hostfile", metavar="FILE", help="one server for each line (one on each worker host)")
    add("--scheduler-ip", metavar="HOST", help="where the scheduler runs (the first worker host)")
    add("--scheduler-port", type=_port, default=9000, metavar="PORT", help="the port that it listens on (9000)")
    add("--scheduler-ssh-port", type=_port, metavar="PORT", help="its host's ssh port")
    add("--interface", metavar="NAME", help="the network interface that every role advertises")
    add("--username", metavar="USER", help="the ssh user, where a hostfile names none")
    add("--env", action="append", default=[], metavar="KEY:VALUE", help="for every role; KEY alone copies it from here")
    add("--ssh", type=shlex.split, default=["ssh"], metavar="COMMAND", help="ssh with options, as in 'ssh -i KEY'")
    add("--python", metavar="PATH", help="the hosts' Python that has psrt (this one's path, or else python3)")
    add("command", nargs=argparse.REMAINDER, help="what each worker process runs")


def _variable(text: str) -> tuple[str, str]:
    found = re.fullmatch(r"([A-Za-z_]\w*)(?:[:=](.*))?", text, re.DOTALL | re.ASCII)
    if not found:
        raise SetupError(f"--env is {text!r}, but must be KEY:VALUE, KEY=VALUE or KEY")
    name, value = found[1], os.environ.get(found[1]) if found[2] is None else found[2]
    if value is None:
        raise SetupError(f"--env {name} has no value, and {name} is not set here")
    if name in _SET_BY_LAUNCHER:
        raise SetupError(f"--env cannot set {name}, which comes from {_SET_BY_LAUNCHER[name]}")
    return name, value


def _scheduler(options: argparse.Namespace, hosts: list[Host]) -> Host:
    try:
        host = parse_host(options.scheduler_ip.strip()) if options.scheduler_ip else hosts[0]
    except ValueError as error:
        raise SetupError(f"--scheduler-ip: {error}") from None
    if options.scheduler_ip and host.ssh_port:
        raise SetupError("--scheduler-ip takes no port: use --scheduler-port or --scheduler-ssh-port")
    if is_loopback(host.name) and (far := [other.name for other in hosts if not is_loopback(other.name)]):
        raise SetupError(f"{far[0]} cannot reach a scheduler at {host.name}: give its real address as --scheduler-ip")
    listed = next((other for other in hosts if other.name == host.name), host)
    return Host(host.name, options.scheduler_ssh_port or listed.ssh_port, host.user or listed.user)


def run(options: argparse.Namespace) -> int:
    arguments = command_line(options.command)
    workers = read_hostfile(options.worker_hostfile, of_workers=True)
    servers = list(dict.fromkeys(host._replace(slots=None) for host in workers))
    if options.server_hostfile:
        servers = read_hostfile(options.server_hostfile)
    variables = {name: value for name, value in os.environ.items() if name.startswith(_FORWARDED)}
    variables |= dict(map(_variable, options.env))
    variables["DMLC_PS_ROOT_PORT"] = str(options.scheduler_port)
    if options.interface:
        variables["DMLC_INTERFACE"] = options.interface
    pythons = [options.python] if options.python else [sys.executable, "python3"]
    ssh = Ssh(options.ssh or ["ssh"], options.username, pythons)
    return run_remote_job(arguments, workers, servers, _scheduler(options, workers + servers), variables, ssh)
