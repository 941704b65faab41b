"""Rank 1 dies just as its machine's ranks have begun a collective."""

import os
import signal
import sys
from pathlib import Path

import torch

import psrt.torch as ps

sys.path.append(str(Path(__file__).parents[2] / "gpu"))
from rig import rig_for

ps.init()
rig = rig_for(ps.rank())
model = ps.DistributedDataParallel(torch.nn.Linear(300, 300))
for step in range(3):
    if (step, ps.rank()) == (1, 1):
        rig.device.current.queue.append(lambda: os.kill(os.getpid(), signal.SIGKILL))
    model.zero_grad()
    model(torch.ones(300)).sum().backward()
    print("finite:", bool(model.module.weight.grad.isfinite().all()), flush=True)
