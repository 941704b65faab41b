"""elastic_training.py FOLDER: trains until FOLDER/stop exists, and logs each step's samples and weights."""

import hashlib
import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import psrt.torch as ps
from psrt.torch import elastic

ps.init()
torch.manual_seed(ps.rank())
first = torch.nn.Sequential(torch.nn.Linear(200, 400), torch.nn.BatchNorm1d(400))
first.unused = torch.nn.Parameter(torch.ones(3))
second = torch.nn.Linear(400, 100)
model = ps.DistributedDataParallel(first, compression="rotate", find_unused_parameters=True)
optimizers = [
    torch.optim.AdamW(first.parameters()),
    ps.DistributedOptimizer(torch.optim.SGD(second.parameters(), 0.01), compression="dgc:momentum=0.5,warmup=20"),
]
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizers[1], 0.999)
sampler = elastic.Sampler(10**5, 4)
loader = torch.utils.data.DataLoader(range(10**5), batch_sampler=sampler)
state = elastic.State(
    model=model, second=second, adam=optimizers[0], sgd=optimizers[1], schedule=schedule, sampler=sampler, step=0
)
for samples in state.batches(loader):
    if state.step == 3:
        model.set_compression("powersgd")
    second(model(torch.sin(samples[:, None] * torch.arange(200.0)))).square().mean().backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    schedule.step()
    state.step += 1
    weights = torch.nn.utils.parameters_to_vector([*first.parameters(), *second.parameters()]).detach()
    assert (dist.get_rank(), dist.get_world_size()) == (ps.rank(), ps.size()) and weights.isfinite().all()
    digest = hashlib.sha1(weights.numpy()).hexdigest()
    print("step", state.step, digest, json.dumps([ps.rank(), ps.size(), samples.tolist()]))
    dist.all_reduce(stop := torch.tensor(int(Path(sys.argv[1], "stop").exists())))
    if stop:
        break
    time.sleep(0.05)
