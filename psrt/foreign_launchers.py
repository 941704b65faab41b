"""What torchrun, srun and mpirun tell a process about its job."""

import os
import re
import zlib
from collections.abc import Mapping
from typing import NamedTuple

from psrt.errors import SetupError

# Below Linux's ephemeral range, and below torch's customary 29500.
_DERIVED_PORTS = range(20000, 29000)


class Launch(NamedTuple):
    rank: int
    size: int
    host: str  # of the store in which the ranks meet
    port: int
    serves_store: bool = False  # the launcher runs that store; otherwise rank 0 does
    one_machine_job: str = ""  # names the job if all its ranks are on one machine, and so need no store


def _number(environ: Mapping[str, str], name: str) -> int:
    text = environ.get(name, "").strip()
    if not text.isdecimal():
        raise SetupError(f"{name} is {text!r}, but must be a whole number" if text else f"{name} is not set")
    return int(text)


def first_host(node_list: str) -> str:
    """Of a Slurm list such as `gpu[01-04,07],cpu1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0].strip()


def _launch(environ: Mapping[str, str], rank: str, size: str, job: str, host: str, one_machine: bool) -> Launch:
    place = _number(environ, rank), _number(environ, size)
    if place[0] >= place[1]:
        raise SetupError(f"{rank} is {place[0]}, but must be below {size}={place[1]}")
    host = environ.get("MASTER_ADDR", "").strip() or ("127.0.0.1" if one_machine or place[1] == 1 else host)
    if not host:
        raise SetupError("MASTER_ADDR is not set: export it to every rank, as the host of rank 0")
    port = _DERIVED_PORTS[zlib.crc32(job.encode()) % len(_DERIVED_PORTS)]
    if environ.get("MASTER_PORT", "").strip():
        port = _number(environ, "MASTER_PORT")
    serves_store = environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return Launch(*place, host, port, serves_store, job if one_machine else "")


def _open_mpi_head(environ: Mapping[str, str]) -> str:
    """The address of mpirun's own host, where rank 0 runs unless the hostfile starts elsewhere."""
    found = re.search(r"tcp://([\d.,]+)", environ.get("OMPI_MCA_orte_hnp_uri", ""))
    return next((a for a in found[1].split(",") if not a.startswith("127.")), "") if found else ""


def _is_in_slurms_shell(environ: Mapping[str, str]) -> bool:
    """Only task 0 of `srun --pty` has the terminal. An srun that is typed there passes the variable to all its own."""
    terminal = os.path.realpath(f"/proc/{environ.get('SLURM_TASK_PID', 'self')}/fd/0")
    return "SLURM_PTY_PORT" in environ and environ.get("SLURM_PROCID") == "0" and terminal.startswith("/dev/pts/")


def detect(environ: Mapping[str, str]) -> Launch | None:
    """Innermost launcher first: torchrun and mpirun are often started by srun."""
    if environ.get("RANK") and environ.get("WORLD_SIZE"):
        return _launch(environ, "RANK", "WORLD_SIZE", "", "", False)
    for rank, size, local_size in (
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
        ("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
    ):
        if environ.get(local_size):
            job = environ.get("PMIX_NAMESPACE", "")
            one_machine = environ[local_size] == environ.get(size)
            return _launch(environ, rank, size, job, _open_mpi_head(environ), one_machine)
    # Not SLURM_NTASKS: a batch script has that too, and is one process.
    if environ.get("SLURM_STEP_NUM_TASKS") and not _is_in_slurms_shell(environ):
        job = f"slurm {environ.get('SLURM_JOB_ID')}.{environ.get('SLURM_STEP_ID')}"
        head = first_host(environ.get("SLURM_STEP_NODELIST", ""))
        one_machine = environ.get("SLURM_STEP_NUM_NODES") == "1"
        return _launch(environ, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", job, head, one_machine)
    return None
