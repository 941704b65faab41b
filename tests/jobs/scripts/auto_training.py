"""Trains with PSRT_COMPRESSION until the file exists. A sleep stands for compute, so a busy machine matters little."""

import itertools
import os
import sys
import time

import torch
from models import assert_same_on_all_ranks, batch, loss_of, mlp

import psrt.torch as ps
from psrt.torch import elastic

model = ps.DistributedDataParallel(mlp(width=512))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
state = elastic.State(model=model)
for step in itertools.count():
    state.sync()
    optimizer.zero_grad()
    time.sleep(float(sys.argv[2]))
    loss_of(model(batch(step))).backward()
    optimizer.step()
    if ps.push_pull(torch.tensor(float(os.path.exists(sys.argv[1]))), name="done"):
        break
assert_same_on_all_ranks(model.parameters())
