"""How every command ends: an exit code, and for psrt's own errors one line in place of a traceback."""

import os
import signal
import sys
from collections.abc import Callable

from psrt import log
from psrt.errors import PsrtError


def exit_code_of(command: Callable[[], int | None]) -> int:
    try:
        code = command() or 0
        if sys.stdout:
            sys.stdout.flush()
        return code
    except BrokenPipeError:  # as in `psrt codecs | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 128 + signal.SIGPIPE
    except PsrtError as error:
        log.report(error)
        return getattr(error, "exit_code", 1)
    except KeyboardInterrupt:
        return 130
