"""One step under DDP, whose mean gradient is known."""

import torch

import psrt.torch as ps

model = ps.DistributedDataParallel(torch.nn.Linear(512, 512, bias=False))
model(torch.full((1, 512), float(ps.rank()))).sum().backward()
assert (model.module.weight.grad == (ps.size() - 1) / 2).all()
print(f"rank {ps.rank()} of {ps.size()} has the mean, and shared {ps.stats().shared_memory_bytes_sent} bytes")
