"""late_arrival.py FOLDER: a newcomer enters between two backward passes of a step, and later a founder dies."""

import os
import sys
import time
from pathlib import Path

import torch
from models import Lookup, assert_same_on_all_ranks, batch, loss_of, mlp

import psrt.torch as ps
from psrt.torch import elastic

ps.init()
network, table = mlp(), ps.DistributedDataParallel(Lookup())
optimizer = ps.DistributedOptimizer(torch.optim.SGD(network.parameters(), 0.1), backward_passes_per_step=4)
of_table = torch.optim.SGD(table.parameters(), 0.1)
state = elastic.State(network=network, optimizer=optimizer, table=table, passes=0)
state.sync()
while state.passes < 16:
    if state.passes == 6:
        Path(sys.argv[1], "come").touch()
        while ps.size() < 3:
            time.sleep(0.05)
            state.sync()
    if state.passes == 13 and os.environ["DMLC_WORKER_ID"] == "1":
        os.kill(os.getpid(), 9)
    loss_of(network(batch(state.passes))).backward()
    loss_of(table(batch(state.passes))).backward()
    of_table.step()
    of_table.zero_grad()
    state.passes += 1
    if state.passes % 4 == 0:
        torch.nn.utils.clip_grad_norm_(network.parameters(), 0.05)
        optimizer.step()
        optimizer.zero_grad()
    if state.passes != 6:
        state.sync()
assert ps.size() == 2
assert_same_on_all_ranks([*network.parameters(), *table.parameters()])
