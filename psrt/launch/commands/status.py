"""psrt status"""

import argparse
import dataclasses
import json
import os
import re
import sys
import time

from psrt import config
from psrt.consensus.clocks import Clocks
from psrt.errors import PeerTimeoutError, SetupError
from psrt.observe import status_views
from psrt.observe.client import ask
from psrt.transport import addresses, beacon, sockets
from psrt.transport.locator import Locator

_ANSWER_SECONDS = 5.0
_WATCH_SECONDS = 1.0
_CLEAR_SCREEN = "\x1b[H\x1b[J"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "scheduler",
        nargs="?",
        metavar="HOST:PORT",
        help="the scheduler; by default DMLC_PS_ROOT_URI and DMLC_PS_ROOT_PORT, or else the job on this machine",
    )
    parser.add_argument("--watch", "-w", action="store_true", help="show it every second until the job ends")
    parser.add_argument("--json", action="store_true", help="print one line of JSON")


def _on_this_machine() -> str:
    found = sorted(beacon.jobs())
    if not found:
        raise SetupError("found no running job on this machine: name its scheduler, as in `psrt status HOST:PORT`")
    if len(found) > 1:
        names = ", ".join(endpoint.removeprefix("tcp://") for endpoint in found)
        raise SetupError(f"{len(found)} jobs are running on this machine: name one of {names}")
    return found[0]


def _endpoint(text: str | None, settings: config.Config) -> str:
    host, port = settings.scheduler_host, settings.scheduler_port
    if text is None and not (host and port):
        return _on_this_machine()
    if text is not None:
        text = text.strip().removeprefix("tcp://")
        if text.startswith("ipc://"):
            return text
        if text.isdecimal():
            host, port = host or "127.0.0.1", int(text)
        elif match := re.fullmatch(r"(\[.+\]|[^:]+)(?::([0-9]+))?/?", text):
            host, port = match[1].strip("[]"), int(match[2] or port)
        if not (text.isdecimal() or match) or not 0 < port < 65536:
            raise SetupError(f"{text!r} is not a scheduler's address, such as 10.0.0.1:9000")
    try:
        return sockets.tcp_endpoint(addresses.resolve(host), port)
    except OSError as error:
        raise SetupError(f"cannot resolve {host!r} ({error.strerror})") from None


def run(options: argparse.Namespace) -> int:
    settings = config.parse(os.environ)
    endpoint = _endpoint(options.scheduler, settings)
    if endpoint in beacon.jobs():  # it has its own token, whatever this shell has
        settings = dataclasses.replace(settings, token="")
    locator, clocks = Locator(settings, endpoint), Clocks.of(settings)
    status = ask(locator, _ANSWER_SECONDS)
    while True:
        if options.json:
            print(json.dumps(status_views.as_json(status)), flush=True)
        else:
            lead = _CLEAR_SCREEN if options.watch and sys.stdout.isatty() else ""
            print(lead + "\n".join(status_views.as_lines(status)), end="\n" * (1 + options.watch), flush=True)
        if not options.watch:
            return 0
        time.sleep(_WATCH_SECONDS)
        try:
            status = ask(locator, clocks.silence + clocks.canvass if locator.standbys else _ANSWER_SECONDS)
        except PeerTimeoutError:
            print("The scheduler no longer answers, so the job has probably ended.", file=sys.stderr)
            return 0
