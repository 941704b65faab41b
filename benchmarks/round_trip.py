"""A dense all-reduce before and after the round trip grows in the middle of a run. It needs vde's wirefilter."""

import argparse
import statistics
import sys

from benchmarks import cluster
from benchmarks.network import bits_per_second, set_delay


def _measure(size_bytes: int, milliseconds: float, repeats: int) -> list[dict[str, list[float]]]:
    import torch
    import torch.distributed as dist

    import psrt.torch as ps
    from psrt.bench.turns import take_turns

    tensor, phases = torch.zeros(size_bytes // 4), []
    contenders = {"psrt": lambda: ps.push_pull_inplace(tensor, name="x"), "Gloo": lambda: dist.all_reduce(tensor)}
    for delay in (0, milliseconds / 2):
        if ps.rank() == 0:
            set_delay(cluster.shared_folder(), delay)
        # One after the other, so that psrt's turns are the first after the change.
        phases.append({name: take_turns({name: run}, repeats)[name] for name, run in contenders.items()})
    return phases


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2, help="each with a server; the first one's link is delayed")
    parser.add_argument("--rate", type=bits_per_second, default=100e6)
    parser.add_argument("--round-trip-ms", type=float, default=80)
    parser.add_argument("--mib", type=float, default=4)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--tcp", default="", help="a congestion control, such as cubic")
    options = parser.parse_args()
    if cluster.is_worker():
        return cluster.work(lambda: _measure(int(options.mib * 2**20), options.round_trip_ms, options.repeats))
    setting = cluster.Cluster(options.workers, options.workers, 0, options.rate, 1, True, options.tcp)
    near, far = setting.run("benchmarks.round_trip", sys.argv[1:])
    print(f"{options.mib:g} MiB, {setting}; median of {options.repeats}")
    for name in near:
        before, after = statistics.median(near[name]), statistics.median(far[name])
        print(
            f"{name:<6}{1000 * before:7.0f} ms, then {1000 * after:.0f} ms ({1000 * min(far[name]):.0f} to "
            f"{1000 * max(far[name]):.0f}) with a round trip of {options.round_trip_ms:g} ms: {after / before:.2f}x"
        )


if __name__ == "__main__":
    main()
