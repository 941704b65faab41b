"""A DDP step of a model that is nothing but small tensors, through psrt and through Gloo."""

import argparse
import functools
import random
import statistics
import sys

from benchmarks import cluster
from benchmarks.network import bits_per_second


def _measure(tensors: int, repeats: int) -> dict[str, list[float]]:
    import torch

    import psrt.torch as ps
    from psrt.bench.turns import take_turns

    class Model(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            draw = random.Random(0)
            self.weights = torch.nn.ParameterList(torch.zeros(draw.randint(256, 4096)) for _ in range(tensors))
            self.listed = list(self.weights)

        def forward(self, factor: int) -> torch.Tensor:
            return torch.cat(self.listed).sum() * factor

    models = {"Gloo": torch.nn.parallel.DistributedDataParallel(Model()), "psrt": ps.DistributedDataParallel(Model())}

    def step(name: str) -> None:
        models[name](ps.rank()).backward()

    def check(name: str) -> None:
        if not (torch.cat([p.grad for p in models[name].parameters() if p.grad is not None]) == 0.5).all():
            raise AssertionError(f"{name} gave a wrong mean")
        models[name].zero_grad()

    return take_turns({name: functools.partial(step, name) for name in models}, repeats, after=check)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=bits_per_second, default=None, help="such as 1gbit; unshaped by default")
    parser.add_argument("--tensors", type=int, default=314, help="of 256 to 4,096 elements")
    parser.add_argument("--repeats", type=int, default=100)
    options = parser.parse_args()
    if cluster.is_worker():
        return cluster.work(lambda: _measure(options.tensors, options.repeats))
    setting = cluster.Cluster(2, 2, 0, options.rate)
    medians = {name: statistics.median(t) for name, t in setting.run("benchmarks.small_tensors", sys.argv[1:]).items()}
    print(f"{setting}; {options.tensors} tensors; median of {options.repeats}")
    for name, seconds in medians.items():
        print(f"{name:<6}{1000 * seconds:9.2f} ms, {1e6 * seconds / options.tensors:.1f} us for each tensor")
    print(f"psrt is {medians['Gloo'] / medians['psrt']:.2f}x as fast as Gloo")


if __name__ == "__main__":
    main()
