"""psrt demo"""

import argparse
import os
import sys

import psrt
from psrt.launch.commands import add_counts, count
from psrt.launch.local_job import run_local_job
from psrt.planner.setting import check_setting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_counts(parser, servers=2)
    parser.add_argument("--compression", metavar="SPEC", help="the codec (PSRT_COMPRESSION, or rotate:bits=2)")
    parser.add_argument("--steps", type=count, default=600, help="training steps (600)")


def run(options: argparse.Namespace) -> int:
    spec = options.compression
    if spec is None:
        check_setting(spec := os.environ.get("PSRT_COMPRESSION") or "rotate:bits=2")
    check_setting(spec, "--compression")
    script = os.path.join(os.path.dirname(psrt.__file__), "demo", "train.py")
    return run_local_job([sys.executable, script, spec, str(options.steps)], options.workers, options.servers)
