"""bpslaunch [COMMAND...]

Starts this machine's part of a job, as DMLC_ROLE says.

  worker     runs COMMAND once for each GPU, or BYTEPS_LOCAL_SIZE times
  server     aggregates gradients, and ignores COMMAND
  scheduler  assigns ranks and watches the job, and ignores COMMAND

Every role needs DMLC_NUM_WORKER, DMLC_NUM_SERVER, DMLC_PS_ROOT_URI and DMLC_PS_ROOT_PORT, and workers need
DMLC_WORKER_ID too. With DMLC_NUM_WORKER=1 a worker needs nothing else. Roles may start in any order.
"""

import os
import secrets
import shlex
import shutil
import sys

from psrt import config
from psrt.compression.spec import parse_spec
from psrt.errors import SetupError
from psrt.launch import devices
from psrt.launch.entry import exit_code_of
from psrt.launch.service import run_service
from psrt.launch.supervisor import Command, supervise


def command_line(words: list[str]) -> list[str]:
    """The user's command. One quoted string that names no program is split as a shell would, but never run by one."""
    words = words[1:] if words[:1] == ["--"] else words
    if len(words) == 1 and not shutil.which(words[0]) and not os.path.exists(words[0]):
        try:
            words = shlex.split(words[0])
        except ValueError as error:
            raise SetupError(f"cannot read the command {words[0]!r}: {error}") from None
    if not words:
        raise SetupError("there is no command for the workers to run; add one, such as `python train.py`")
    return words


def _launch(words: list[str]) -> int:
    settings = config.for_launcher()
    if settings.role != "worker":
        run_service(settings)
        return 0
    parse_spec(settings.compression, "PSRT_COMPRESSION")
    arguments = command_line(words)
    size = devices.local_size(settings, os.environ)
    environ = {**os.environ, "PSRT_JOB_ID": secrets.token_hex(8)}
    return supervise(
        [
            Command(
                f"worker {settings.machine}" + (f".{local_rank}" if size > 1 else ""),
                arguments,
                devices.worker_environment(environ, local_rank, size, size),
                reads_input=local_rank == 0,
            )
            for local_rank in range(size)
        ]
    )


def main() -> int:
    if sys.argv[1:] in (["-h"], ["--help"]):
        print(__doc__, end="")
        return 0
    return exit_code_of(lambda: _launch(sys.argv[1:]))
