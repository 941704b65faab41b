"""psrt plan"""

import argparse
import dataclasses
import math
import re

from psrt.errors import SetupError
from psrt.launch.commands import count
from psrt.planner.goal import is_auto, parse_goal
from psrt.planner.planner import Planner, with_speeds
from psrt.planner.profile import Profile, load_profile
from psrt.planner.report import report

_RATE = re.compile(r"(\d*\.?\d+(?:e\+?\d{1,2})?) *([kmgt]?)(bits?|bytes?|be|b|)(?:/s|/sec|ps)?", re.IGNORECASE)


def bits_per_second(text: str) -> float:
    if match := _RATE.fullmatch(text.strip()):
        number, prefix, unit = match.groups()
        rate = float(number) * 1000.0 ** " kmgt".index(prefix.lower() or " ")
        rate *= 8 if unit == "B" or unit.lower().startswith("byte") else 1
        if 1e3 <= rate < math.inf:  # a bare 25 could be of any unit
            return rate
    raise argparse.ArgumentTypeError(f"{text!r} is not a rate such as 25gbit, 100 Mbit/s or 1.2GB/s")


def _count_or_zero(text: str) -> int:
    return 0 if text.strip() == "0" else count(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "What is not given stays as the profile has it."
    parser.add_argument("profile", metavar="PROFILE", help='a file that compression="auto" wrote to PSRT_PLAN_DIR')
    parser.add_argument("--model", metavar="NAME", help="which one, if the file is a table of several models")
    parser.add_argument("--machines", type=count, metavar="N", help="worker machines")
    parser.add_argument("--gpus", type=count, metavar="G", help="ranks on each")
    parser.add_argument("--servers", type=count, metavar="S", help="servers in all; those beyond N are spare")
    parser.add_argument("--spare", type=_count_or_zero, metavar="K", help="servers on machines of their own")
    parser.add_argument("--bandwidth", type=bits_per_second, metavar="RATE", help="of each machine, such as 25gbit")
    parser.add_argument("--compression", default="auto", metavar="SPEC", help="such as auto:error=0.02, or one codec")
    parser.add_argument("--output", "-o", metavar="FILE", help="write the plan there, for compression=FILE")
    parser.add_argument("--all", action="store_true", help="list every tensor")


def _what_if(profile: Profile, options: argparse.Namespace) -> Profile:
    old, hardware = profile.cluster, profile.hardware
    machines, gpus, spare = options.machines or old.machines, options.gpus or old.gpus, options.spare
    if spare is None:
        spare = max(0, options.servers - machines) if options.servers else old.spare_servers
    colocated = math.ceil((old.servers - old.spare_servers) * machines / old.machines)
    try:
        cluster = dataclasses.replace(
            old,
            machines=machines,
            gpus=gpus,
            servers=options.servers or colocated + spare or machines,
            spare_servers=spare,
            bandwidth=options.bandwidth or old.bandwidth,
        )
    except ValueError as error:
        raise SetupError(str(error)) from None
    scale = gpus / old.gpus  # each rank keeps its cores
    hardware = dataclasses.replace(
        hardware, cores=scale * hardware.cores, training_cores=scale * hardware.training_cores
    )
    return dataclasses.replace(profile, cluster=cluster, hardware=hardware)


def run(options: argparse.Namespace) -> int:
    spec = options.compression if is_auto(options.compression) else f"auto:codec={options.compression}"
    goal = parse_goal(spec, "--compression")
    profile = _what_if(load_profile(options.profile, options.model), options)
    planner = Planner(with_speeds(profile, "fp16"), goal)
    choices = planner.choose()
    if options.output:
        planner.to_plan(choices).save(options.output)
    print("\n".join(report(planner, choices, options.all)))
    if assumed := [codec for codec in planner.goal.codecs if codec not in profile.codecs]:
        print(f"The profile has no speeds for {', '.join(assumed)}, so these are estimates.")
    return 0
