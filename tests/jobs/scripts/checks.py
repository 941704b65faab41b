"""Runs many checks in one job, since starting torch costs seconds. A test reads one verdict each."""

import faulthandler
import json
import sys
import traceback
from pathlib import Path


def run_checks(namespace, rank):
    verdicts = {}
    for name, check in list(namespace.items()):
        if name.startswith("check_") and name.removeprefix("check_") in (sys.argv[2:] or [name.removeprefix("check_")]):
            faulthandler.dump_traceback_later(60)  # shows where a check hangs
            try:
                check()
                verdicts[name] = "passed"
            except Exception:
                verdicts[name] = traceback.format_exc()
            Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(verdicts))
    faulthandler.cancel_dump_traceback_later()
