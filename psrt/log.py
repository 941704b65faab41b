"""psrt's logger, and the wording that its messages share."""

import logging
import sys
from collections.abc import Iterable

logger = logging.getLogger("psrt")


class _StderrHandler(logging.Handler):
    """Looks up sys.stderr on each record, since notebooks and test runners replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            sys.stderr.write(f"psrt: {record.getMessage()}\n")
            sys.stderr.flush()
        except (OSError, ValueError):
            self.handleError(record)


def configure(level: int) -> None:
    logger.setLevel(level)
    if not logger.handlers:
        logger.addHandler(_StderrHandler())
        logger.propagate = False


def report(error: BaseException) -> None:
    sys.stderr.write(f"psrt: error: {error}\n")
    sys.stderr.flush()


def listing(noun: str, numbers: Iterable[int], most: int = 16) -> str:
    """'rank 3', or 'ranks 1, 2 and 5'."""
    items = [str(number) for number in sorted(numbers)]
    if len(items) > most:
        items[most:] = [f"{len(items) - most} more"]
    return f"{noun} {items[0]}" if len(items) == 1 else f"{noun}s {', '.join(items[:-1])} and {items[-1]}"
