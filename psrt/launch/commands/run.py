"""psrt run"""

import argparse

from psrt.launch.commands import add_counts, count
from psrt.launch.local_job import run_local_job
from psrt.launch.workers import command_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "psrt run [--workers N] [--servers M] [--local-size L] -- COMMAND..."
    add_counts(parser, servers=1)
    parser.add_argument("--local-size", type=count, default=1, metavar="L", help="processes for each worker (1)")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="what each worker process runs")


def run(options: argparse.Namespace) -> int:
    return run_local_job(command_line(options.command), options.workers, options.servers, options.local_size)
