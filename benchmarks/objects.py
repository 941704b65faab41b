"""One worker's bytes to all the others, as an object and as Gloo's broadcast, taking turns on the same links."""

import argparse
import statistics
import sys
import time
from collections import defaultdict

from benchmarks import cluster
from benchmarks.network import bits_per_second, bytes_transmitted


def _measure(size_bytes: int, repeats: int) -> dict[str, list[tuple[float, int]]]:
    import numpy as np
    import torch
    import torch.distributed as dist

    from psrt.objects import Client

    store, is_root = Client(), dist.get_rank() == 0
    values = np.random.default_rng(0).integers(0, 256, size_bytes, np.uint8)

    def by_gloo() -> np.ndarray:
        received = values if is_root else np.empty_like(values)
        dist.broadcast(torch.from_numpy(received), 0)
        return received

    def as_object() -> np.ndarray:
        if is_root:
            store.put("benchmark", values, replicate=False)
        return values if is_root else store.get("benchmark")

    runs = defaultdict(list)
    for _ in range(1 + repeats):
        for name, share in {"Gloo": by_gloo, "object": as_object}.items():
            dist.barrier()
            started, before = time.perf_counter(), bytes_transmitted()
            received = share()
            slowest = torch.tensor(time.perf_counter() - started)
            dist.all_reduce(slowest, dist.ReduceOp.MAX)
            runs[name].append((float(slowest), bytes_transmitted() - before))
            if not np.array_equal(received, values):
                raise AssertionError(f"{name} delivered other bytes")
        if is_root:
            store.delete("benchmark")
    return {name: results[1:] for name, results in runs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--servers", type=int, default=4, help="on hosts of their own")
    parser.add_argument("--rate", type=bits_per_second, default=250e6, help="such as 1gbit, or unshaped")
    parser.add_argument("--mib", type=float, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    size_bytes = max(1, int(options.mib * 2**20))
    if cluster.is_worker():
        return cluster.work(lambda: _measure(size_bytes, options.repeats))
    setting = cluster.Cluster(options.workers, 0, options.servers, options.rate)
    runs = setting.run("benchmarks.objects", sys.argv[1:])
    print(f"{size_bytes} bytes, {setting}; median of {options.repeats}")
    for name, results in runs.items():
        seconds, sent = map(statistics.median, zip(*results, strict=True))
        print(f"{name:<8}{1000 * seconds:8.0f} ms; the root sent {sent / size_bytes:.2f} times the bytes")
    if options.rate:
        print(f"{'one copy':<8}{8000 * size_bytes / options.rate:8.0f} ms")


if __name__ == "__main__":
    main()
