"""Times steps under DistributedOptimizer and under CrossBarrier, on the same links.

CrossBarrier hides the next forward pass and the optimizer's step behind the transfer, so it gains most when the link
takes about as long as those and backward together. By default layers sleep, as a host does while its accelerator
works; for real compute, pass `--sleep-ms 0` and a large `--batch` on a machine with cores to spare.
"""

import argparse
import statistics
import sys
import time

from benchmarks import cluster
from benchmarks.network import bits_per_second

_WARM_UP, _TURNS = 2, 3
_LAYERS, _WIDTH = 16, 384
_CONTENDERS = "no communication", "DistributedOptimizer", "CrossBarrier"


def _train(contender: str, options: argparse.Namespace) -> tuple[float, str]:
    """The seconds that a step takes, and a digest of the final weights."""
    import hashlib

    import torch
    from torch import nn

    import psrt.torch as ps

    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.LayerNorm(_WIDTH)) for _ in range(_LAYERS)))

    def pause(layer: nn.Module, inputs: object, output: torch.Tensor) -> None:
        time.sleep(options.sleep_ms / 1000)
        output.register_hook(lambda _: time.sleep(2 * options.sleep_ms / 1000))

    for layer in model if options.sleep_ms else ():
        layer.register_forward_hook(pause)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    if contender == "DistributedOptimizer":
        ps.DistributedOptimizer(optimizer, model.named_parameters())
    elif contender == "CrossBarrier":
        ps.CrossBarrier(model, optimizer)
    torch.manual_seed(ps.rank())
    inputs, moments = torch.randn(options.batch, _WIDTH), []
    ps.barrier()
    for _ in range(_WARM_UP + options.steps):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), inputs).backward()
        optimizer.step()
        moments.append(time.perf_counter())
    weights = torch.cat([weight.flatten() for weight in model.state_dict().values()])
    return (moments[-1] - moments[_WARM_UP - 1]) / options.steps, hashlib.sha256(weights.numpy().data).hexdigest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2, help="each host also runs a server")
    parser.add_argument("--rate", type=bits_per_second, default=100e6, help="such as 1gbit, or unshaped")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--steps", type=int, default=3, help=f"in each of {_TURNS} turns")
    parser.add_argument(
        "--sleep-ms",
        type=float,
        default=16,
        help="simulates an accelerator: a layer's forward time; backward doubles it",
    )
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    if cluster.is_worker():
        return cluster.work(lambda: [{name: _train(name, options) for name in _CONTENDERS} for _ in range(_TURNS)])

    setting = cluster.Cluster(options.workers, options.workers, 0, options.rate)
    turns = setting.run("benchmarks.cross_barrier", sys.argv[1:])
    seconds = {name: [turn[name][0] for turn in turns] for name in _CONTENDERS}
    print(f"{setting}; {_LAYERS} layers of {_WIDTH} x {_WIDTH}, batch {options.batch}, exact gradients")
    if options.sleep_ms:
        print(f"simulated compute: each layer sleeps {options.sleep_ms:g} ms in forward, and twice that in backward")
    print(f"{'':<24}{'median step':>12}{'faster':>9}  each turn, in ms")
    for name, times in seconds.items():
        step = statistics.median(times)
        speed = statistics.median(seconds["DistributedOptimizer"]) / step
        print(f"{name:<24}{1000 * step:9.0f} ms{speed:8.2f}x  {' '.join(f'{1000 * t:.0f}' for t in times)}")
    if any(turn["CrossBarrier"][1] != turn["DistributedOptimizer"][1] for turn in turns):
        raise SystemExit("the two wrappers ended with different weights")
    print("both wrappers ended with the same weights, bit for bit")


if __name__ == "__main__":
    main()
