"""Trains the demo's transformer under torch DDP on Gloo and under psrt, on the same links.

A contender is `ddp`, `floor` (no communication), or a psrt spec string. Ratios are against the first.
"""

import argparse
import itertools
import statistics
import sys
import time

from benchmarks import cluster
from benchmarks.network import bits_per_second, bytes_transmitted

_WARM_UP = 3


def _train(contender: str, steps: int, seed: int) -> dict[str, float]:
    import torch
    import torch.distributed as dist

    import psrt.torch as ps
    from psrt.demo import workload

    corpus = workload.Corpus()
    network = workload.new_model(corpus, seed)
    model: torch.nn.Module = network
    if contender == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(network)
    elif contender != "floor":
        model = ps.DistributedDataParallel(network, compression=contender)
    optimizer = workload.new_optimizer(model)
    moments, counters = [], []
    for batch in itertools.islice(corpus.batches(ps.rank(), seed), steps):
        workload.loss_on(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        if contender == "floor":
            dist.barrier()  # or ranks that share cores would drift apart
        moments.append(time.perf_counter())
        counters.append(bytes_transmitted())
    sent = torch.tensor(float(counters[-1] - counters[_WARM_UP]))
    dist.all_reduce(sent)
    loss = corpus.held_out_loss(network) if ps.rank() == 0 else 0.0
    dist.barrier()
    return {
        "step": statistics.median(end - start for start, end in itertools.pairwise(moments[_WARM_UP:])),
        "bytes": float(sent) / ps.size() / (steps - 1 - _WARM_UP),
        "loss": loss,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contenders", nargs="*", default=["ddp", "none", "rotate:bits=2", "rotate:bits=1", "floor"])
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--colocated", type=int, default=4, help="servers on worker hosts")
    parser.add_argument("--spare", type=int, default=0, help="servers on hosts of their own")
    parser.add_argument("--rate", type=bits_per_second, default=100e6, help="such as 1gbit, or unshaped")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_intermixed_args()
    if options.steps < _WARM_UP + 2:
        parser.error(f"--steps must be at least {_WARM_UP + 2}")
    if cluster.is_worker():
        return cluster.work(lambda: [_train(name, options.steps, options.seed) for name in options.contenders])

    setting = cluster.Cluster(options.workers, options.colocated, options.spare, options.rate)
    results = setting.run("benchmarks.training", sys.argv[1:])
    print(f"{setting}; seed {options.seed}; bytes are a worker host's, for each step")
    print(f"{'':<24}{'median step':>12}{'faster':>9}{'on the wire':>14}{'fewer':>9}  loss at step {options.steps}")
    for name, result in zip(options.contenders, results, strict=True):
        speed, saving = results[0]["step"] / result["step"], results[0]["bytes"] / max(result["bytes"], 1)
        print(
            f"{name:<24}{1000 * result['step']:9.0f} ms{speed:8.2f}x"
            f"{result['bytes'] / 1e6:11.3f} MB{saving:8.1f}x  {result['loss']:.3f}"
        )


if __name__ == "__main__":
    main()
