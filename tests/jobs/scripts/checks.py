"""Runs many checks in one job, since starting torch costs seconds. A test reads one verdict each."""

import contextlib
import faulthandler
import json
import logging
import sys
import time
import traceback
import unittest
from pathlib import Path


@contextlib.contextmanager
def logged():
    """The lines that psrt logs meanwhile, on this rank."""
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("psrt").addHandler(handler)
    try:
        yield lines
    finally:
        logging.getLogger("psrt").removeHandler(handler)


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


def needs(owner, attribute):
    if not hasattr(owner, attribute):
        raise unittest.SkipTest(f"this torch has no {attribute}")


def run_checks(namespace, rank):
    verdicts = {}
    for name, check in list(namespace.items()):
        if name.startswith("check_") and name.removeprefix("check_") in (sys.argv[2:] or [name.removeprefix("check_")]):
            faulthandler.dump_traceback_later(60)  # shows where a check hangs
            try:
                check()
                verdicts[name] = "passed"
            except unittest.SkipTest as reason:
                verdicts[name] = f"skipped: {reason}"
            except Exception:
                verdicts[name] = traceback.format_exc()
            Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(verdicts))
    faulthandler.cancel_dump_traceback_later()
