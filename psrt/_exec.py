"""How a process learns that it runs under `psrt exec`, as do the ranks that a script starts itself."""

import contextlib
import os
import socket
from typing import TYPE_CHECKING

from psrt.errors import SetupError

if TYPE_CHECKING:
    from psrt.config import Config

VARIABLE = "_PSRT_EXEC"  # names the socket at which `psrt exec` listens. psrt_autoload reads it too
NOTHING_FOUND = (
    "found nothing to attach to, so no gradient goes through psrt. It attaches to torch's DistributedDataParallel and "
    "to fully_shard, which frameworks use only in a job of several processes"
)


def is_active() -> bool:
    return bool(os.environ.get(VARIABLE))


def report_outcome() -> None:
    """This process has said what became of its model, so `psrt exec` need not."""
    if is_active():
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.sendto(b"1", socket.MSG_DONTWAIT, f"\0{os.environ[VARIABLE]}")


def refuse_elasticity(config: "Config") -> None:
    if config.min_workers:
        raise SetupError(
            "psrt exec and psrt.integrations train on a fixed set of ranks: unset PSRT_MIN_WORKERS and let torchrun "
            "restart the job, or write the loop with psrt.torch.elastic.State"
        )
