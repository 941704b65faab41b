"""Importing this runs a server or the scheduler, as DMLC_ROLE says, until the job ends."""

import sys

from psrt import config
from psrt.errors import SetupError
from psrt.launch.entry import exit_code_of
from psrt.launch.service import run_service


def _serve() -> None:
    settings = config.for_launcher()
    if settings.role == "worker":
        raise SetupError("DMLC_ROLE is worker, but `import byteps.server` runs a server or the scheduler")
    run_service(settings)


if _code := exit_code_of(_serve):
    sys.exit(_code)
