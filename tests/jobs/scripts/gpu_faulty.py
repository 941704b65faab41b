"""gpu_faulty.py FAULT: trains on a simulated device with that fault, and then on the CPU."""

import sys
from pathlib import Path

import torch
from models import assert_same_on_all_ranks, batch, loss_of, mlp

import psrt.torch as ps

sys.path.append(str(Path(__file__).parents[2] / "gpu"))
from rig import rig_for, through_the_host

ps.init()
device, fault = rig_for(ps.rank()).device, sys.argv[1]
if fault == "launch" and ps.rank() == 1:
    device.refused_kernels |= {"decode_grid", "decode_sparse"}


def trained(spec, steps=4):
    model = ps.DistributedDataParallel(mlp(width=300), compression=spec)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(steps):
        launches = device.counts["launches"]
        loss_of(model(batch(step))).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert device.counts["launches"] == launches, "this rank still uses the kernels"
    return list(model.parameters())


weights = trained(sys.argv[2])
with through_the_host():
    assert all(map(torch.equal, weights, trained(sys.argv[2])))
assert_same_on_all_ranks(weights)
