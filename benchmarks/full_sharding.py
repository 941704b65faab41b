"""An unchanged script on Gloo and under `psrt exec`: FSDP2 over all ranks, ZeRO, and all-reduces by hand."""

import argparse
import json
import re
import statistics
from pathlib import Path
from typing import NamedTuple

from benchmarks.network import bits_per_second
from benchmarks.unchanged import run_on_hosts
from psrt.tables import duration, size

_LAYER_BYTES = 4 << 20


class Work(NamedTuple):
    way: str
    task: str
    steps: int
    seeds: int = 1
    is_shaped: bool = False


WORKS = {
    "step": Work("fsdp", "transformer", 10, is_shaped=True),
    "loss": Work("fsdp", "narrow", 400, seeds=3),
    "lora": Work("fsdp", "lora", 5),
    "memory-small": Work("fsdp", "16", 4),
    "memory-large": Work("fsdp", "160", 4),
    "zero": Work("zero", "transformer", 10),
    "by-hand": Work("by-hand", "transformer", 10),
}


def _run(work: Work, compression: str | None, options: argparse.Namespace) -> list[dict[str, float]]:
    through = ["-m", "psrt", "exec", "--compression", compression] if compression else []
    command = [*through, str(Path(__file__).with_name("plain_sharding.py")), *map(str, work[:4])]
    rate, variables = options.rate if work.is_shaped else None, {"PYTHONPATH": str(Path(__file__).parents[1])}
    if work.task.isdigit():  # or glibc keeps several times the weights' size in freed blocks, under stock FSDP2 too
        variables["MALLOC_MMAP_THRESHOLD_"] = "131072"
    output = run_on_hosts(command, options.ranks, rate, options.hosts, **variables).output
    [figures] = re.findall("figures: (.*)", output)
    return list(json.loads(figures))


def _line(work: Work, stock: list[dict[str, float]], own: list[dict[str, float]], ranks: int) -> str:
    if work.seeds > 1:
        gaps = [ours["loss"] - theirs["loss"] for ours, theirs in zip(own, stock, strict=True)]
        dense, each = statistics.median(run["loss"] for run in stock), " ".join(f"{gap:+.3f}" for gap in gaps)
        return f"held-out loss {dense:.3f} on Gloo, and {statistics.median(gaps):+.3f} ({each})"
    (theirs,), (ours,) = stock, own
    if work.task.isdigit():
        gain = ranks * (ours["peak"] - theirs["peak"])
        return f"weights of {size(int(work.task) * _LAYER_BYTES)}; a host's ranks peak {size(gain)} higher"
    sent, steps = (theirs["bytes"], ours["bytes"]), (theirs["step"], ours["step"])
    line = f"a host sends {' and '.join(map(size, sent))} a step, {sent[0] / sent[1]:.1f}x fewer"
    times = f"; a step takes {' and '.join(map(duration, steps))}, {steps[0] / steps[1]:.1f}x faster"
    return line + times * work.is_shaped


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", default=list(WORKS), help=", ".join(WORKS))
    parser.add_argument("--hosts", type=int, default=2)
    parser.add_argument("--ranks", type=int, default=2, help="on each host")
    parser.add_argument("--rate", type=bits_per_second, default=100e6, help="for the work `step`")
    parser.add_argument("--compression", nargs="+", default=["rotate"])
    options = parser.parse_args()
    if "lora" in options.works:
        from benchmarks.slow_link_tasks import Topics

        Topics().model(0)  # the test hosts reach no hub, so they need it in the cache
    for name in options.works:
        stock = _run(WORKS[name], None, options)
        for spec in options.compression:
            print(
                f"{name}, {spec}: {_line(WORKS[name], stock, _run(WORKS[name], spec, options), options.ranks)}",
                flush=True,
            )


if __name__ == "__main__":
    main()
