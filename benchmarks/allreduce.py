"""A dense all-reduce through psrt and through Gloo, taking turns on the same links."""

import argparse
import statistics
import sys
from collections.abc import Callable

import psutil

from benchmarks import cluster
from benchmarks.network import bits_per_second
from psrt.protocol.placement import server_shares

# tbf counts whole Ethernet frames: 1514 bytes for each 1448 of TCP payload.
_FRAMING = 1514 / 1448
_COUNTED_BYTES = 1 << 24  # the kernel counts CPU time in steps of 10 ms


def _counting_cores(contender: Callable[[], object], spent: list[tuple[float, float]]) -> Callable[[], None]:
    """Notes the whole machine's seconds in programs and in the kernel, which also plays the links."""

    def counted() -> None:
        before = psutil.cpu_times()
        contender()
        after = psutil.cpu_times()
        spent.append((after.user - before.user, after.system + after.softirq - before.system - before.softirq))

    return counted


def _measure(
    size_bytes: int, repeats: int, calls: int
) -> tuple[dict[str, list[float]], dict[str, list[tuple[float, float]]]]:
    import torch
    import torch.distributed as dist

    import psrt.torch as ps
    from psrt.bench.turns import take_turns

    tensor = torch.empty(size_bytes // 4)
    group = dist.new_group(backend="psrt")
    operations = [dist.ReduceOp.SUM] + [dist.ReduceOp.MAX] * (calls - 1)  # which leave the sum as it is
    contenders: dict[str, Callable[[], object]] = {
        "Gloo": lambda: [dist.all_reduce(tensor, op) for op in operations],
        "psrt": lambda: [dist.all_reduce(tensor, op, group) for op in operations],
    }

    def check(name: str) -> None:
        if not (tensor == ps.size() * (ps.size() + 1) / 2).all():
            raise AssertionError(f"{name} gave a wrong sum")

    spent: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
    if ps.rank() == 0 and size_bytes >= _COUNTED_BYTES:
        contenders = {name: _counting_cores(contender, spent[name]) for name, contender in contenders.items()}
    turns = take_turns(contenders, repeats, before=lambda: tensor.fill_(ps.rank() + 1), after=check)
    return {name: [seconds / calls for seconds in times] for name, times in turns.items()}, spent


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
    parser.add_argument("--calls", type=int, default=1, help="in a row, in each turn")
    parser.add_argument("--tcp", default="", help="a congestion control, such as cubic")
    options = parser.parse_args()
    size_bytes = max(4, int(options.mib * 2**20))
    if cluster.is_worker():
        return cluster.work(lambda: _measure(size_bytes, options.repeats, options.calls))

    setting = cluster.Cluster(
        options.workers, options.colocated, options.spare, options.rate, congestion_control=options.tcp
    )
    if options.one_host:
        setting = cluster.Cluster(1, 0, 0, None, local_size=options.workers)
    seconds, spent = setting.run("benchmarks.allreduce", sys.argv[1:])
    print(f"{size_bytes} bytes, {setting}; median of {options.repeats} (fastest to slowest)")
    for name, times in seconds.items():
        print(
            f"{name:<6}{1000 * statistics.median(times):9.2f} ms ({1000 * min(times):.2f} to {1000 * max(times):.2f})"
        )
        if spent[name]:
            programs, kernel = map(statistics.median, zip(*spent[name], strict=True))
            print(f"{'':<6}{1000 * programs:9.0f} ms of the cores in programs, and {1000 * kernel:.0f} in the kernel")
    if setting.rate:
        print(f"limit {1000 * _wire_limit(setting, size_bytes):8.1f} ms")
    print(f"psrt is {statistics.median(seconds['Gloo']) / statistics.median(seconds['psrt']):.2f}x as fast as Gloo")


if __name__ == "__main__":
    main()
