"""The psrt command."""

import argparse
import importlib
import sys
from collections.abc import Sequence

import psrt
from psrt.launch.entry import exit_code_of

# Each is a module of psrt.launch.commands with `add_arguments(parser)` and `run(options) -> exit code`.
# Only the chosen one is imported, so that `psrt doctor` runs where the others cannot.
_COMMANDS = {
    "exec": "run an unchanged DDP or HSDP script, with its gradients going through psrt",
    "run": "run a whole job on this machine",
    "launch": "run a whole job on other hosts, over ssh",
    "demo": "train a small transformer with compressed gradients",
    "bench": "time dense and compressed exchanges against Gloo or NCCL",
    "codecs": "list the codecs, with their settings and sizes",
    "plan": "predict a step's time, and choose what to compress, for a cluster of any size",
    "trace": "merge a job's traces, and show where its time went",
    "status": "show a running job",
    "doctor": "check this machine's installation and variables",
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(prog="psrt", description="A parameter-server runtime for PyTorch.")
    parser.add_argument("--version", action="version", version=f"psrt {psrt.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if name in arguments[:1]:
            module = importlib.import_module(f"psrt.launch.commands.{name}")
            module.add_arguments(command)
            command.set_defaults(action=module.run)
    options = parser.parse_args(arguments)
    return exit_code_of(lambda: options.action(options))
