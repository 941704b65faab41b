"""Rank 1 stops stepping, so rank 0 runs into the staleness bound."""

import time

import torch

import psrt
import psrt.torch as ps

weight = torch.nn.Parameter(torch.ones(3))
try:
    ps.DistributedOptimizer(torch.optim.SGD([weight]), pace=ps.Async())
except psrt.SetupError as error:
    print(error, flush=True)
optimizer = ps.DistributedOptimizer(torch.optim.SGD([weight]), pace=ps.FirstK(2, deadline=0.5, staleness=3))
weight.sum().backward()
while True:
    optimizer.step()
    print(optimizer.rounds, "rounds", flush=True)
    time.sleep(100 * ps.rank())
