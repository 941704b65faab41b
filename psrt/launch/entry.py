"""How every command ends: an exit code, and for psrt's own errors one line in place of a traceback."""

from collections.abc import Callable

from psrt import log
from psrt.errors import PsrtError


def exit_code_of(command: Callable[[], int | None]) -> int:
    try:
        return command() or 0
    except PsrtError as error:
        log.report(error)
        return getattr(error, "exit_code", 1)
    except KeyboardInterrupt:
        return 130
