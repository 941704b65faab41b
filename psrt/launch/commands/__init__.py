"""The subcommands of `psrt`, and the arguments that they share."""

import argparse


def count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def add_counts(parser: argparse.ArgumentParser, servers: int) -> None:
    parser.add_argument("--workers", type=count, default=2, metavar="N", help="worker machines to act as (2)")
    parser.add_argument("--servers", type=count, default=servers, metavar="M", help=f"server processes ({servers})")
