"""The demo's transformer under FSDP2: stock HSDP on Gloo, against psrt's two ways in."""

import argparse
import itertools
import resource
import statistics
import sys
import time
import warnings
from typing import Any

from benchmarks import cluster
from benchmarks.network import bits_per_second, bytes_transmitted

_WARM_UP = 3


def _train(way: str, spec: str, steps: int) -> dict[str, float]:
    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    import psrt.torch as ps
    from psrt.demo import workload

    warnings.filterwarnings("ignore", ".*returned a view tensor")  # nothing changes it in place
    corpus, shape = workload.Corpus(), (ps.size() // ps.local_size(), ps.local_size())
    backends: dict[str, Any] = {"backend_override": {"shard": "psrt"}} if way.endswith("+psrt") else {}
    way = way.removesuffix("+psrt")
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard"), **backends)
    model = workload.new_model(corpus)
    for module in (*list(model.layers)[:-1], model):
        fully_shard(module, mesh=mesh["shard"] if way in ("optimizer", "floor") else mesh)
    optimizer = workload.new_optimizer(model)
    if way == "hook":
        ps.register_hook(model, spec)
    elif way == "optimizer":
        ps.DistributedOptimizer(optimizer, model.named_parameters(), spec)
    moments, counters = [], []
    for batch in itertools.islice(corpus.batches(ps.rank()), steps):
        workload.loss_on(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        moments.append(time.perf_counter())
        counters.append(bytes_transmitted())
    dist.all_reduce(sent := torch.tensor(float(counters[-1] - counters[_WARM_UP])))
    return {
        "step": statistics.median(end - start for start, end in itertools.pairwise(moments[_WARM_UP:])),
        "bytes": float(sent) / ps.size() / (steps - 1 - _WARM_UP),
        "loss": corpus.held_out_loss(model),
    }


def _memory(spec: str, steps: int) -> dict[str, float]:
    """What a rank's peak gains when psrt averages a shard of 256 MiB of gradients that FSDP has already reduced."""
    import psutil
    import torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, ones

    import psrt.torch as ps

    shape = ps.size() // ps.local_size(), ps.local_size()
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard"))["shard"]
    parameters = [torch.nn.Parameter(ones(2048, 2048, device_mesh=mesh, placements=[Shard(0)])) for _ in range(16)]
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    optimizer = torch.optim.SGD(parameters, 0.1)
    optimizer.step()
    before = psutil.Process().memory_info().rss
    ps.DistributedOptimizer(optimizer, compression=spec)
    for _ in range(steps):
        optimizer.step()
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"shard": 256 / ps.local_size(), "peak": (peak - before) / 2**20}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "ways",
        nargs="*",
        default=["stock", "hook", "optimizer", "floor"],
        help="floor sends nothing between hosts; after +psrt, FSDP's own collectives use psrt",
    )
    parser.add_argument("--local-size", type=int, default=2, help="ranks on each of two hosts")
    parser.add_argument("--rate", type=bits_per_second, default=100e6, help="such as 1gbit, or unshaped")
    parser.add_argument("--compression", default="rotate")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--memory", action="store_true", help="measure that instead")
    options = parser.parse_intermixed_args()
    if cluster.is_worker() and options.memory:
        return cluster.work(lambda: _memory(options.compression, 4))
    if cluster.is_worker():
        return cluster.work(lambda: [_train(way, options.compression, options.steps) for way in options.ways])

    setting = cluster.Cluster(2, 2, 0, options.rate, options.local_size)
    results = setting.run("benchmarks.sharded", sys.argv[1:])
    print(f"{setting}; {options.local_size} ranks on each; {options.compression}")
    if options.memory:
        shard, peak = results["shard"], results["peak"]
        return print(
            f"a shard of {shard:.0f} MiB: psrt adds {peak:.0f} MiB to a rank's peak, {peak / shard:.2f} shards"
        )
    print(f"{'':<12}{'median step':>12}{'faster':>9}{'a host sends':>14}{'fewer':>9}  loss at step {options.steps}")
    for way, result in zip(options.ways, results, strict=True):
        speed, saving = results[0]["step"] / result["step"], results[0]["bytes"] / result["bytes"]
        print(
            f"{way:<12}{1000 * result['step']:9.0f} ms{speed:8.2f}x"
            f"{result['bytes'] / 1e6:11.3f} MB{saving:8.1f}x  {result['loss']:.3f}"
        )


if __name__ == "__main__":
    main()
