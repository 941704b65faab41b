"""The second worker takes a break, and must come back with the first one's state."""

import sys
import time
from pathlib import Path

import torch

import psrt.torch as ps
from psrt.torch import elastic

ps.init()
model, takes_a_break = torch.nn.Linear(200, 200), ps.rank() == 1
optimizer = ps.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), compression="topk")
state = elastic.State(model=model, optimizer=optimizer, step=0, steps_alone=0, steps_after=0)
went_on = Path(sys.argv[1], "the other went on")
while state.steps_after < 3:
    if takes_a_break and state.step == 2:
        takes_a_break = False
        ps.suspend()
        while not went_on.exists():
            time.sleep(0.05)
        ps.resume(2, 1)
    state.sync()
    optimizer.zero_grad()
    model(torch.randn(4, 200)).square().mean().backward()
    optimizer.step()
    state.step += 1
    state.steps_alone += ps.size() == 1
    state.steps_after += bool(state.steps_alone) and ps.size() == 2
    if state.steps_alone:
        went_on.touch()
    time.sleep(0.02)
print("ended", state.step, float(model.weight.detach().double().sum()))
