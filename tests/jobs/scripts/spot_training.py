"""spot_training.py FOLDER [PACE]: trains until FOLDER/stop exists, and saves its state however it ends."""

import hashlib
import io
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import psrt.torch as ps
from psrt.torch import elastic

torch.manual_seed(0)
model = network = torch.nn.Linear(200, 400)
optimizer = torch.optim.SGD(network.parameters(), 0.01)
if sys.argv[2:]:
    pace = ps.LocalSteps(4, lr=1, momentum=0, fragments=2, delay=1)
    ps.DistributedOptimizer(optimizer, network.named_parameters(), "topk", pace=pace)
else:
    model = ps.DistributedDataParallel(network, compression="topk")
sampler = elastic.Sampler(10**5, 4)
loader = torch.utils.data.DataLoader(range(10**5), batch_sampler=sampler, num_workers=1)
state = elastic.State(model=model, optimizer=optimizer, sampler=sampler, step=0)
try:
    for samples in state.batches(loader):
        model(torch.sin(samples[:, None] * torch.arange(200.0))).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        state.step += 1
        print("step", state.step, ps.size(), hashlib.sha1(network.weight.detach().numpy()).hexdigest())
        stop = torch.tensor(int(Path(sys.argv[1], "stop").exists()))
        if not sys.argv[2:]:
            dist.all_reduce(stop)
        if stop:
            break
        time.sleep(0.05)
    if sys.argv[2:]:
        optimizer.finish()
finally:
    torch.save(state.state_dict(), io.BytesIO())
    print("saved after step", state.step)
