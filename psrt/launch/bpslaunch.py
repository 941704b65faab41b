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
import signal
import sys

from psrt import config, log
from psrt.launch import devices
from psrt.launch.entry import exit_code_of
from psrt.launch.pinning import core_shares
from psrt.launch.service import run_service
from psrt.launch.supervisor import cannot_run, supervise
from psrt.launch.workers import LAUNCHED, command_line, worker_command
from psrt.planner.setting import check_setting


def _launch(words: list[str]) -> int:
    settings = config.for_launcher()
    if settings.role != "worker":
        run_service(settings)
        return 0
    log.configure(settings.log_level)
    check_setting(settings.compression)
    arguments = command_line(words)
    if LAUNCHED in os.environ:  # as in `psrt launch ... bpslaunch python train.py`, the habit from dist_launcher.py
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would keep that
        try:
            os.execvp(arguments[0], arguments)
        except OSError as error:
            raise cannot_run(arguments[0], error) from None
    size = devices.local_size(settings, os.environ)
    environ = {**os.environ, "PSRT_JOB_ID": secrets.token_hex(8)}
    shares = core_shares(settings, size)
    tags = [f"worker {settings.machine}" + (f".{local_rank}" if size > 1 else "") for local_rank in range(size)]
    return supervise([worker_command(tag, arguments, environ, index, size, shares) for index, tag in enumerate(tags)])


def main() -> int:
    if sys.argv[1:] in (["-h"], ["--help"]):
        print(__doc__, end="")
        return 0
    return exit_code_of(lambda: _launch(sys.argv[1:]))
