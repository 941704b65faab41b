"""Runs a benchmark's worker function on test hosts, with psrt and Gloo side by side."""

import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.network import INTERFACE, delayed, set_congestion_control, shaped_hosts
from psrt.launch.supervisor import Command, supervise
from psrt.service_process import service_arguments

_FOLDER = "BENCHMARK_FOLDER"


@dataclass(frozen=True)
class Cluster:
    workers: int
    colocated_servers: int
    spare_servers: int
    rate: float | None
    local_size: int = 1
    delays_first_host: bool = False
    congestion_control: str = ""  # the kernel's default

    def __str__(self) -> str:
        if self.workers == 1:
            return f"{self.local_size} ranks on one host"
        links = f"{self.rate / 1e6:g} Mbit/s" if self.rate else "unshaped links"
        servers = f"{self.colocated_servers} colocated and {self.spare_servers} spare servers"
        return f"{self.workers} workers, {servers}, {links}"

    def run(self, module: str, arguments: list[str]) -> Any:
        """Runs `module` on each worker host, and returns what rank 0's function returned."""
        with (
            shaped_hosts(self.workers + self.spare_servers, self.rate) as hosts,
            tempfile.TemporaryDirectory() as folder,
            delayed(hosts[0], Path(folder)) if self.delays_first_host else contextlib.nullcontext(),
        ):
            for host in hosts if self.congestion_control else ():
                set_congestion_control(host, self.congestion_control)
            shared = {
                **os.environ,
                "DMLC_NUM_WORKER": str(self.workers),
                "DMLC_NUM_SERVER": str(self.colocated_servers + self.spare_servers),
                "DMLC_PS_ROOT_URI": hosts[0].address,
                "DMLC_PS_ROOT_PORT": "9000",
                "GLOO_SOCKET_IFNAME": INTERFACE,
                "OMP_NUM_THREADS": "1",
                "BYTEPS_LOG_LEVEL": os.environ.get("BYTEPS_LOG_LEVEL", "ERROR"),
                _FOLDER: folder,
            }
            services = [("scheduler", hosts[0])] * (self.workers > 1)
            services += [("server", host) for host in hosts[: self.colocated_servers] + hosts[self.workers :]]
            commands = [
                Command(role, host.command(*service_arguments()), {**shared, "DMLC_ROLE": role}, is_service=True)
                for role, host in services
            ]
            for rank in range(size := self.workers * self.local_size):
                machine, local_rank = divmod(rank, self.local_size)
                place = {
                    "DMLC_WORKER_ID": machine,
                    "BYTEPS_LOCAL_RANK": local_rank,
                    "BYTEPS_LOCAL_SIZE": self.local_size,
                }
                variables = {name: str(value) for name, value in {**place, "RANK": rank, "WORLD_SIZE": size}.items()}
                program = hosts[machine].command(sys.executable, "-m", module, *arguments)
                commands.append(Command(f"rank {rank}", program, {**shared, **variables}))
            if code := supervise(commands):
                raise SystemExit(code)
            return json.loads(Path(folder, "result.json").read_text())


def is_worker() -> bool:
    return _FOLDER in os.environ


def shared_folder() -> Path:
    return Path(os.environ[_FOLDER])


def work(function: Callable[[], Any]) -> None:
    """Calls `function` with Gloo as torch's default group and psrt running beside it."""
    import torch.distributed as dist

    import psrt.torch as ps

    folder = shared_folder()
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=size)
    ps.init()
    result = function()
    if rank == 0:
        (folder / "result.json").write_text(json.dumps(result))
    dist.barrier()
    ps.shutdown()
    dist.destroy_process_group()
