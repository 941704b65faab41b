"""The psrt command."""

import argparse
import os
import sys
from collections.abc import Sequence

import psrt
from psrt.compression.spec import parse_spec
from psrt.launch.bpslaunch import command_line
from psrt.launch.entry import exit_code_of
from psrt.launch.local_job import run_local_job


def _count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def _run(options: argparse.Namespace) -> int:
    return run_local_job(command_line(options.command), options.workers, options.servers, options.local_size)


def _demo(options: argparse.Namespace) -> int:
    spec = options.compression
    if spec is None:
        spec = parse_spec(os.environ.get("PSRT_COMPRESSION") or "rotate:bits=2", "PSRT_COMPRESSION").spec
    parse_spec(spec, "--compression")
    script = os.path.join(os.path.dirname(psrt.__file__), "demo", "train.py")
    return run_local_job([sys.executable, script, spec, str(options.steps)], options.workers, options.servers)


def _add_counts(parser: argparse.ArgumentParser, servers: int) -> None:
    parser.add_argument("--workers", type=_count, default=2, metavar="N", help="worker machines to act as (2)")
    parser.add_argument("--servers", type=_count, default=servers, metavar="M", help=f"server processes ({servers})")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="psrt", description="A parameter-server runtime for PyTorch.")
    parser.add_argument("--version", action="version", version=f"psrt {psrt.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    run = commands.add_parser(
        "run",
        help="run a whole job on this machine",
        usage="psrt run [--workers N] [--servers M] [--local-size L] -- COMMAND...",
    )
    _add_counts(run, servers=1)
    run.add_argument("--local-size", type=_count, default=1, metavar="L", help="processes for each worker (1)")
    run.add_argument("command", nargs=argparse.REMAINDER, help="what each worker process runs")
    run.set_defaults(action=_run)

    demo = commands.add_parser("demo", help="train a small transformer with compressed gradients")
    _add_counts(demo, servers=2)
    demo.add_argument("--compression", metavar="SPEC", help="the codec (PSRT_COMPRESSION, or rotate:bits=2)")
    demo.add_argument("--steps", type=_count, default=600, help="training steps (600)")
    demo.set_defaults(action=_demo)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    return exit_code_of(lambda: options.action(options))
