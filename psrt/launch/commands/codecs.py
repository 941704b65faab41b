"""psrt codecs"""

import argparse
import textwrap
from collections.abc import Mapping

from psrt.compression.layout import Layout
from psrt.compression.registry import codec_named, codec_names
from psrt.compression.settings import COMMON, Setting

_VARIABLE = ("sparse", "threshold", "inceptionn")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("specs", nargs="*", metavar="SPEC", help="describe these in full, such as topk:ratio=0.05")


def _bits(spec: str) -> str:
    layout = Layout("float32", (1024, 1024), "mean", spec)
    return "varies" if layout.codec.name in _VARIABLE else f"{8 * layout.total_bytes / layout.length:.2f}"


def _defaults(settings: Mapping[str, Setting]) -> str:
    return ", ".join(key if s.default is None else f"{key}={s.default}" for key, s in settings.items())


def _list() -> None:
    print(f"{'codec':<12}{'bits':>6}  advice; settings")
    for name in codec_names():
        try:
            kind = codec_named(name)
            line = f"{_bits(name):>6}  {kind.advice}"
        except ValueError as error:
            print(f"{name:<12}{'':>6}  {error}")
            continue
        own = ", ".join(filter(None, [_defaults(kind.settings), "feedback=1" * kind.feedback_by_default]))
        print(f"{name:<12}{line}" + (f"\n{'':<20}{own}" if own else ""))
    notes = f"Bits are a worker's, per element of a 1024 by 1024 matrix. All take {_defaults(COMMON)} and downlink."
    print(f"\n{textwrap.fill(notes, 100)}")


def _describe(spec: str) -> None:
    codec = Layout("float32", (1,), "mean", spec).codec
    sides = [side for side, on in (("workers", codec.worker_feedback), ("servers", codec.server_feedback)) if on]
    print(f"{codec.spec}: {codec.advice}\n  bits per element: {_bits(spec)}; downlink: {codec.downlink.name}")
    print(f"  error feedback: {' and '.join(sides) or 'none'}")
    for key, setting in codec.known_settings().items():
        print(f"  {key:<14}{'' if codec.values[key] is None else codec.values[key]!s:<10}{setting.expected}")


def run(options: argparse.Namespace) -> int:
    for spec in options.specs:
        _describe(spec)
    if not options.specs:
        _list()
    return 0
