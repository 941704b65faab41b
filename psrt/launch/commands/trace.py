"""psrt trace"""

import argparse
import json
import os
from pathlib import Path

from psrt import config
from psrt.errors import SetupError
from psrt.log import listing
from psrt.observe import traces
from psrt.observe.breakdown import Breakdown
from psrt.observe.perfetto import chrome_events


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("places", nargs="*", metavar="DIR", help="folders or files of one job (BYTEPS_TRACE_DIR)")
    parser.add_argument("--output", "-o", metavar="FILE", help="the merged trace (merged.json in the first folder)")


def _write(processes: list[traces.Process], output: Path) -> None:
    if output.resolve() in {process.path.resolve() for process in processes}:
        raise SetupError(f"{output} is one of the traces to merge: choose another --output")
    try:
        with output.open("w") as file:
            file.write('{"displayTimeUnit": "ms", "traceEvents": [\n')
            file.write(",\n".join(map(json.dumps, chrome_events(processes))))
            file.write("\n]}\n")
    except OSError as error:
        raise SetupError(f"cannot write {output} ({error.strerror}): choose another --output") from None


def run(options: argparse.Namespace) -> int:
    places = options.places or [config.parse(os.environ).trace_directory]
    processes, others = traces.load(places)
    first = Path(places[0]).expanduser()
    output = Path(options.output or (first if first.is_dir() else first.parent) / "merged.json").expanduser()
    _write(processes, output)
    breakdown = Breakdown(processes)
    if breakdown.workers:
        print("\n".join(breakdown.lines()))
    else:
        print("No worker's exchange was traced. Did the run end before BYTEPS_TRACE_START_STEP?")
    for role, count in processes[0].expected.items():
        if absent := set(range(count)) - {process.rank for process in processes if process.role == role}:
            who = listing("rank" if role == "worker" else role, absent)
            print(
                f"No trace of {who}, whose time counts as wire: set BYTEPS_TRACE_ON=1 there, and copy the folder here."
            )
    if others:
        print(f"Left out {others} file{'s' * (others > 1)} of earlier jobs.")
    print(f"Wrote {output}; open it at https://ui.perfetto.dev")
    return 0
