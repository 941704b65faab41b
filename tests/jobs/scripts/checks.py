"""Runs many checks in one job, since starting torch costs seconds. A test reads one verdict each."""

import contextlib
import faulthandler
import json
import logging
import os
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


def run_checks(namespace, rank, seconds=120):
    """`SCRIPT FOLDER [NAME...]` runs the checks that it names, or those in FOLDER/selected, or all.

    The first that fails, or takes over `seconds`, ends the job.
    """
    folder, verdicts = Path(sys.argv[1]), {}
    checks = {name: check for name, check in namespace.items() if name.startswith("check_")}
    selected = [f"check_{name}" for name in sys.argv[2:]] or checks
    if (folder / "selected").exists():
        selected = (folder / "selected").read_text().split()

    def record(name, verdict):
        verdicts[name] = verdict
        (draft := folder / f"{rank}.draft").write_text(json.dumps(verdicts))
        draft.replace(folder / f"{rank}.verdicts")

    def all_are_through():
        everyone = [json.loads(path.read_text()) for path in folder.glob("*.verdicts")]
        return all(own.get(name, "").startswith(("passed", "skipped")) for own in everyone for name in verdicts)

    for name in [name for name in checks if name in selected]:
        while verdicts and not all_are_through():  # or this check's failure could cut the last short on another rank
            time.sleep(0.002)
        faulthandler.dump_traceback_later(seconds, exit=True)
        record(name, "unfinished: it hung, or the job ended")
        try:
            checks[name]()
            record(name, "passed")
        except unittest.SkipTest as reason:
            record(name, f"skipped: {reason}")
        except BaseException:  # pytest.raises fails with one that is no Exception
            record(name, traceback.format_exc())
            print(verdicts[name], file=sys.stderr), sys.stdout.flush()
            os._exit(1)  # an orderly exit would wait for the other ranks
    faulthandler.cancel_dump_traceback_later()
