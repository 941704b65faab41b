"""A whole job on this machine, on loopback."""

import dataclasses
import os
import socket
from collections.abc import Sequence

from psrt import config, log
from psrt.launch.pinning import core_shares
from psrt.launch.supervisor import Command, supervise
from psrt.launch.workers import worker_command
from psrt.planner.setting import check_setting
from psrt.service_process import service_arguments
from psrt.transport.access import with_token

_LOOPBACK = "127.0.0.1"


def run_local_job(arguments: Sequence[str], workers: int, servers: int, local_size: int = 1) -> int:
    # A cluster's addresses, left over in the shell, have no bearing on this job.
    inherited = with_token({name: value for name, value in os.environ.items() if not name.startswith("DMLC_")})
    with socket.create_server((_LOOPBACK, 0), backlog=4096) as listener:
        shared = {
            **inherited,
            "DMLC_NUM_WORKER": str(workers),
            "DMLC_NUM_SERVER": str(servers),
            "DMLC_PS_ROOT_URI": _LOOPBACK,
            "DMLC_PS_ROOT_PORT": str(listener.getsockname()[1]),
            "BYTEPS_FORCE_DISTRIBUTED": "1",
        }
        settings = config.parse(shared)
        check_setting(settings.compression)
        descriptor = listener.detach()
    log.configure(settings.log_level)
    size = workers * local_size
    shares = core_shares(settings, size, servers)
    commands = []
    for rank in range(size):
        place = {"DMLC_WORKER_ID": str(rank // local_size), "RANK": str(rank), "WORLD_SIZE": str(size)}
        command = worker_command(f"rank {rank}", arguments, shared | place, rank, local_size, shares)
        commands.append(dataclasses.replace(command, expendable=bool(settings.min_workers)))
    scheduler = {**shared, "DMLC_ROLE": "scheduler"}
    commands.append(
        Command(
            "scheduler", service_arguments(descriptor), scheduler, True, descriptors=[descriptor], is_scheduler=True
        )
    )
    commands += [
        Command("server", service_arguments(), {**shared, "DMLC_ROLE": "server"}, True, expendable=servers > 1)
    ] * servers
    return supervise(commands)
