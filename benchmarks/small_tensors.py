"""ResNet-101's gradients one by one, against one tensor of the same total size."""

import argparse
import statistics
import sys

from benchmarks import cluster
from benchmarks.network import bits_per_second


def resnet101_lengths() -> list[int]:
    """Each convolution, with the weight and bias of its batch norm."""
    convolutions, channels = [(3, 64, 7)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 23), (512, 3)):
        for block in range(blocks):
            convolutions += [(channels, width, 1), (width, width, 3), (width, 4 * width, 1)]
            convolutions += [(channels, 4 * width, 1)] * (block == 0)
            channels = 4 * width
    return [
        *(n for inputs, outputs, side in convolutions for n in (inputs * outputs * side**2, outputs, outputs)),
        2048 * 1000,
        1000,
    ]


def _measure(repeats: int) -> dict[str, list[float]]:
    import torch

    import psrt.torch as ps
    from psrt.bench.turns import take_turns

    whole = torch.zeros(sum(resnet101_lengths()))
    parts = whole.split(resnet101_lengths())

    def one_by_one() -> None:
        for handle in [ps.push_pull_async_inplace(part, name=f"part {index}") for index, part in enumerate(parts)]:
            ps.synchronize(handle)

    return take_turns({"one": lambda: ps.push_pull_inplace(whole, name="whole"), "many": one_by_one}, repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=bits_per_second, default=None, help="such as 1gbit; unshaped by default")
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    if cluster.is_worker():
        return cluster.work(lambda: _measure(options.repeats))
    setting, lengths = cluster.Cluster(4, 4, 0, options.rate), resnet101_lengths()
    one, many = map(statistics.median, setting.run("benchmarks.small_tensors", sys.argv[1:]).values())
    print(f"{setting}; {sum(lengths) / 2**18:.0f} MiB; median of {options.repeats}")
    print(f"one tensor {1000 * one:.0f} ms; {len(lengths)} tensors {1000 * many:.0f} ms, {one / many:.2f}x as fast")


if __name__ == "__main__":
    main()
