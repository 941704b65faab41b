"""What sampling the codecs' errors adds to a step: every other step is sampled, and the two kinds are compared."""

import argparse
import os
import statistics
import sys
import time

from benchmarks import cluster
from benchmarks.network import bits_per_second
from psrt.config import Config

_WARM_UP = 6


def _train(options: argparse.Namespace) -> list[float]:
    """The median step without samples, and with them."""
    import torch

    import psrt.torch as ps
    from psrt.demo import workload

    corpus = workload.Corpus()
    batches = corpus.batches(ps.rank())
    network: torch.nn.Module = workload.new_model(corpus)
    if options.small_matrices:
        network = torch.nn.Sequential(*(torch.nn.Linear(*sides, False) for sides in [(1024, 8), (8, 1024)] * 128))
        for matrix in network.parameters():
            torch.nn.init.orthogonal_(matrix)
    model = ps.DistributedDataParallel(network, compression=options.compression)
    optimizer, seconds = workload.new_optimizer(model), []
    for _ in range(_WARM_UP + 2 * options.steps):
        started = time.perf_counter()
        small = options.small_matrices
        (model(torch.randn(64, 1024)).square().mean() if small else workload.loss_on(model, next(batches))).backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - started)
    if not ps.stats().codecs:
        raise SystemExit("nothing was sampled")
    return [statistics.median(seconds[_WARM_UP + is_sampled :: 2]) for is_sampled in (0, 1)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=bits_per_second, default=None, help="such as 1gbit; unshaped by default")
    parser.add_argument("--compression", default="topk")
    parser.add_argument("--small-matrices", action="store_true", help="256 of them, in place of the demo's transformer")
    parser.add_argument("--steps", type=int, default=30, help="of each kind")
    options = parser.parse_args()
    if cluster.is_worker():
        return cluster.work(lambda: _train(options))
    os.environ.update(PSRT_CODEC_CHECK_STEPS="2", BYTEPS_MIN_COMPRESS_BYTES="0")
    plain, sampled = cluster.Cluster(2, 2, 0, options.rate).run("benchmarks.codec_check", sys.argv[1:])
    share = (sampled - plain) / plain / Config.codec_check_steps
    print(f"a step takes {1000 * plain:.1f} ms, and {1000 * sampled:.1f} ms with samples: {share:.2%} at the default")


if __name__ == "__main__":
    main()
