"""A dense all-reduce through psrt and through Gloo, taking turns on the same links."""

import argparse
import statistics
import sys

from benchmarks import cluster
from benchmarks.network import bits_per_second
from psrt.worker.placement import server_shares

# tbf counts whole Ethernet frames: 1514 bytes for each 1448 of TCP payload.
_FRAMING = 1514 / 1448


def _measure(size_bytes: int, repeats: int) -> dict[str, list[float]]:
    import torch
    import torch.distributed as dist

    import psrt.torch as ps
    from psrt.bench.turns import take_turns

    tensor = torch.empty(size_bytes // 4)
    contenders = {
        "Gloo": lambda: dist.all_reduce(tensor),
        "psrt": lambda: ps.push_pull_inplace(tensor, average=False, name="benchmark"),
    }

    def check(name: str) -> None:
        if not (tensor == ps.size() * (ps.size() + 1) / 2).all():
            raise AssertionError(f"{name} gave a wrong sum")

    return take_turns(contenders, repeats, before=lambda: tensor.fill_(ps.rank() + 1), after=check)


def _wire_limit(setting: cluster.Cluster, size_bytes: int) -> float:
    """Seconds for the busiest link's bytes."""
    assert setting.rate
    workers = [f"worker {index}" for index in range(setting.workers)]
    servers = workers[: setting.colocated_servers] + [f"spare {index}" for index in range(setting.spare_servers)]
    loads = [
        1 + (setting.workers - 2) * share if host in workers else setting.workers * share
        for host, share in zip(servers, server_shares(workers, servers), strict=True)
    ]
    return max(1, *loads) * size_bytes * _FRAMING * 8 / setting.rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--colocated", type=int, default=0, help="servers on worker hosts")
    parser.add_argument("--spare", type=int, default=4, help="servers on hosts of their own")
    parser.add_argument("--rate", type=bits_per_second, default=1e9, help="such as 250mbit, or unshaped")
    parser.add_argument("--one-host", action="store_true", help="all ranks on one machine, with no servers or links")
    parser.add_argument("--mib", type=float, default=64)
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args()
    size_bytes = max(4, int(options.mib * 2**20))
    if cluster.is_worker():
        return cluster.work(lambda: _measure(size_bytes, options.repeats))

    setting = cluster.Cluster(options.workers, options.colocated, options.spare, options.rate)
    if options.one_host:
        setting = cluster.Cluster(1, 0, 0, None, local_size=options.workers)
    seconds = setting.run("benchmarks.allreduce", sys.argv[1:])
    print(f"{size_bytes} bytes, {setting}; median of {options.repeats} (fastest to slowest)")
    for name, times in seconds.items():
        print(
            f"{name:<6}{1000 * statistics.median(times):9.2f} ms ({1000 * min(times):.2f} to {1000 * max(times):.2f})"
        )
    if setting.rate:
        print(f"limit {1000 * _wire_limit(setting, size_bytes):8.1f} ms")
    print(f"psrt is {statistics.median(seconds['Gloo']) / statistics.median(seconds['psrt']):.2f}x as fast as Gloo")


if __name__ == "__main__":
    main()
