"""sharded_elastic.py FOLDER WAY: machine 0 dies at step 3, and at step 6 the other waits for a newcomer."""

import hashlib
import os
import sys
import time
from pathlib import Path

import torch
from models import batch, loss_of, mlp
from torch.distributed.fsdp import fully_shard

import psrt.torch as ps
from psrt.torch import elastic

mesh, machine = elastic.machine_mesh("cpu"), int(os.environ["DMLC_WORKER_ID"])
model = mlp(machine, width=201)
for module in (model[2], model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
if sys.argv[2] == "hook":
    ps.register_hook(model, "powersgd")
else:
    ps.DistributedOptimizer(optimizer, model.named_parameters(), "topk")
state = elastic.State(model=model, optimizer=optimizer, step=0)
state.sync()
while state.step < 10:
    if state.step == 6:
        Path(sys.argv[1], "come").touch()
        while ps.size() < 4:
            time.sleep(0.05)
            state.sync()
    loss = loss_of(model(batch(0)))
    if (state.step, machine) == (3, 0):
        os.kill(os.getpid(), 9)
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    state.step += 1
    digest = hashlib.sha1(b"".join(p.full_tensor().detach().numpy().tobytes() for p in model.parameters())).hexdigest()
    print(f"step {state.step} {digest} loss {loss.item():.6f};")
    if state.step != 6:
        state.sync()
