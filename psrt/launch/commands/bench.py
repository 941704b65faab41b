"""psrt bench"""

import argparse
import contextlib
import math
import os

from psrt import config
from psrt.compression.spec import parse_spec
from psrt.errors import SetupError
from psrt.foreign_launchers import detect
from psrt.launch.commands import count
from psrt.planner.goal import is_auto


def _mib(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (size := float(text.lower().removesuffix("mib"))) < math.inf:
            return size
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of MiB above 0")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Start it as you would a training script, as in `bpslaunch psrt bench` or `psrt run -- psrt bench`."
    parser.add_argument("specs", nargs="*", metavar="SPEC", help="the codecs to time (none, fp16 and rotate)")
    parser.add_argument("--mib", type=_mib, default=64, help="the tensor's size in MiB (64)")
    parser.add_argument("--repeats", type=count, default=9, metavar="N", help="turns for each (9)")
    parser.add_argument(
        "--no-peer", action="store_true", help="leave out Gloo or NCCL, which need workers to reach each other"
    )


def run(options: argparse.Namespace) -> int:
    if any(map(is_auto, options.specs)):
        raise SetupError("auto plans for a model, and psrt bench has none: name the codecs to time")
    specs = [parse_spec(spec, "SPEC").spec for spec in options.specs or ("none", "fp16", "rotate")]
    if not (config.parse(os.environ).describes_a_job or detect(os.environ)):
        raise SetupError(
            "psrt bench measures the job that it is started in: try `psrt run -- psrt bench` here, "
            "or make it your cluster's training command"
        )
    from psrt.bench.cluster import measure

    measure(options.mib, specs, options.repeats, not options.no_peer)
    return 0
