"""The BytePS way: wrap the optimizer, and broadcast the starting point.

psrt run --workers 2 --servers 1 -- python examples/byteps_style.py
"""

import torch
from torch import nn

import psrt.torch as bps


def batch(size: int) -> tuple[torch.Tensor, torch.Tensor]:
    x = 6 * torch.rand(size, 1) - 3
    return x, x.sin()


def main() -> None:
    bps.init()
    torch.manual_seed(bps.rank())
    model = nn.Sequential(nn.Linear(1, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 1))
    optimizer = bps.DistributedOptimizer(
        torch.optim.Adam(model.parameters(), 1e-3),
        named_parameters=model.named_parameters(),
        compression=bps.Compression.fp16,
    )
    bps.broadcast_parameters(model.state_dict(), root_rank=0)
    bps.broadcast_optimizer_state(optimizer, root_rank=0)

    def report(when: str) -> None:
        x, y = batch(512)
        mean = bps.push_pull(nn.functional.mse_loss(model(x), y).detach(), name="held-out loss")
        print(f"{when}: loss {mean:.6f}")

    report("before")
    for _ in range(100):
        x, y = batch(32)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # the gradients are already averaged
        optimizer.step()
    report("after")


if __name__ == "__main__":
    main()
