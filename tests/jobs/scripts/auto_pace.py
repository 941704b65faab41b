"""auto_pace.py FOLDER: trains with the pace and the codec on auto, until FOLDER/stop exists."""

import sys
import time
from pathlib import Path

import torch
from models import assert_same_on_all_ranks, batch, loss_of, mlp

import psrt.torch as ps

model = mlp(width=1024)
optimizer = ps.DistributedOptimizer(torch.optim.Adam(model.parameters()), model.named_parameters(), "auto", pace="auto")
while not Path(sys.argv[1], "stop").exists():
    time.sleep(0.1)
    loss_of(model(batch(optimizer.job_steps))).backward()
    optimizer.step()
    optimizer.zero_grad()
optimizer.finish()
assert_same_on_all_ranks([parameter.flatten()[::100] for parameter in model.parameters()])
