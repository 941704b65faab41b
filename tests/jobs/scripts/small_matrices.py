"""A stock DDP script on a test host, whose model is 256 matrices of 8 x 1024. It prints a late step's bytes."""

from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn


class Adapters(nn.Module):
    def __init__(self):
        super().__init__()
        self.matrices = nn.ParameterList(torch.zeros(8, 1024) for _ in range(256))

    def forward(self):
        return sum((matrix - torch.randn(8, 1024)).square().sum() for matrix in self.matrices)


dist.init_process_group("gloo")
model, sent = nn.parallel.DistributedDataParallel(Adapters()), []
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(21):
    model().backward()
    optimizer.step()
    optimizer.zero_grad()
    sent.append(int(Path("/sys/class/net/eth0/statistics/tx_bytes").read_text()))
print(f"\na step sent {(sent[-1] - sent[-11]) // 10} bytes\n", end="")
