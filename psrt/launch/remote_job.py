"""A whole job on other hosts, with one ssh connection for each role."""

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from psrt import config
from psrt.launch import agent
from psrt.launch.hostfile import Host
from psrt.launch.supervisor import Command, Remote, supervise
from psrt.planner.setting import check_setting
from psrt.transport.access import with_token

# Nobody could answer a prompt. ssh keeps an option's first value, so the user's own options win over these.
_SSH_OPTIONS = ("BatchMode=yes", "ConnectTimeout=30", "ServerAliveInterval=15")
# A launcher that is suspended for a moment should not cost a job, so it gets longer than the job's own processes.
_SILENT_HEARTBEAT_TIMEOUTS = 12
_FIRST_PYTHON = 'for p; do command -v "$p" >/dev/null && break; done; exec "$p" -c "$0"'
_AGENT = (
    "import sys, importlib.util as imports; sys.path[:] = filter(None, sys.path); "
    'imports.find_spec("psrt") or sys.exit(f"psrt: error: {sys.executable} lacks psrt: install it or use --python"); '
    "from psrt.launch.agent import main; sys.exit(main())"
)


@dataclass(frozen=True)
class Ssh:
    command: Sequence[str]
    user: str | None
    pythons: Sequence[str]  # the first that a host has runs the agent

    def arguments(self, host: Host) -> list[str]:
        user = host.user or self.user
        return [
            *self.command,
            "-T",
            *(f"-o{option}" for option in _SSH_OPTIONS),
            *(["-p", str(host.ssh_port)] if host.ssh_port else []),
            *(["-l", user] if user else []),
            "--",
            host.name,
            shlex.join(["exec", "sh", "-c", _FIRST_PYTHON, _AGENT, *self.pythons]),
        ]


def run_remote_job(
    arguments: Sequence[str],
    workers: Sequence[Host],
    servers: Sequence[Host],
    scheduler: Host,
    variables: Mapping[str, str],
    ssh: Ssh,
) -> int:
    shared = {
        **with_token(dict(variables)),
        "DMLC_NUM_WORKER": str(len(workers)),
        "DMLC_NUM_SERVER": str(len(servers)),
        "DMLC_PS_ROOT_URI": scheduler.name,
    }
    settings = config.parse(shared)
    check_setting(settings.compression)
    silence = _SILENT_HEARTBEAT_TIMEOUTS * settings.heartbeat_timeout

    def command(role: str, host: Host, machine: int | None = None) -> Command:
        own = {"DMLC_ROLE": role}
        tag = name = f"{role} on {host.name}"
        if machine is not None:
            own["DMLC_WORKER_ID"] = str(machine)
            own |= {"BYTEPS_LOCAL_SIZE": str(host.slots)} if host.slots else {}
            tag, name = host.name, f"worker {machine} on {host.name}"  # bpslaunch adds the worker's own tag
        remote = Remote(name, agent.request(arguments, shared | own, silence), settings.heartbeat_interval)
        expendable = {"server": len(servers) > 1, "worker": bool(settings.min_workers)}.get(role, False)
        place = Command(tag, ssh.arguments(host), os.environ, machine is None, remote=remote)
        return replace(place, expendable=expendable, is_scheduler=role == "scheduler")

    commands = [command("worker", host, machine) for machine, host in enumerate(workers)]
    if settings.uses_servers:
        commands += [command("scheduler", scheduler), *(command("server", host) for host in servers)]
    return supervise(commands)
