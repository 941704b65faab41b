"""Lets auto plan for a model on a GPU, and saves its profile."""

import sys
from pathlib import Path

import torch
from models import assert_same_on_all_ranks, batch, loss_of, mlp

import psrt.torch as ps
from psrt.torch._tuning import survey

sys.path.append(str(Path(__file__).parents[2] / "gpu"))
from rig import rig_for

ps.init()
rig = rig_for(ps.rank())
if rig.simulated:
    survey._GPU_SAMPLE_SHAPE = 8, 1024
model = ps.DistributedDataParallel(mlp(width=128).to(rig.place), compression="auto")
optimizer, random_state = torch.optim.SGD(model.parameters(), 0.01), torch.get_rng_state()
for step in range(9):
    optimizer.zero_grad()
    loss_of(model(batch(step).to(rig.place))).backward()
    optimizer.step()
assert torch.equal(random_state, torch.get_rng_state())
assert_same_on_all_ranks(parameter.cpu() for parameter in model.parameters())
model.save_profile(sys.argv[1])
