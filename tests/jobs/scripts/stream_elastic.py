"""stream_elastic.py FOLDER PACE: takes local steps until FOLDER/stop exists, and logs each step's samples."""

import hashlib
import json
import os
import sys
import time
from pathlib import Path

import torch

import psrt.torch as ps
from psrt.torch import elastic

PACES = {
    "streaming": ps.LocalSteps(6, lr=0.5, momentum=0.5, fragments=3, delay=2),
    "quorum": ps.LocalSteps(6, lr=1, momentum=0, fragments=3, delay=2, quorum=2, grace=0.02),
    "auto": "auto",
}

ps.init()
torch.manual_seed(ps.rank())
network = torch.nn.Sequential(torch.nn.Linear(200, 400), torch.nn.Linear(400, 100))
network.counter = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))  # each step raises it by 1
groups = [{"params": [*network[0].parameters(), *network[1].parameters()]}, {"params": [network.counter], "lr": 1}]
optimizer = ps.DistributedOptimizer(
    torch.optim.SGD(groups, 0.01), network.named_parameters(), "rotate", pace=PACES[sys.argv[2]]
)
sampler = elastic.Sampler(150, 2)
loader = torch.utils.data.DataLoader(range(150), batch_sampler=sampler)
state, stop = elastic.State(model=network, optimizer=optimizer, sampler=sampler), Path(sys.argv[1], "stop")
while not stop.exists():
    for samples in state.batches(loader):
        (network(torch.sin(samples[:, None] * torch.arange(200.0))).square().mean() - network.counter).backward()
        optimizer.step()
        optimizer.zero_grad()
        print(
            "step",
            json.dumps([optimizer.job_steps, network.counter.item(), ps.size(), sampler.epoch, samples.tolist()]),
        )
        time.sleep(0.03)
        if (pause := Path(sys.argv[1], f"suspend {os.environ['DMLC_WORKER_ID']}")).exists():
            pause.unlink()
            ps.suspend()
            time.sleep(2)
            ps.resume(3, 1)
            print("resumed")
        if stop.exists():
            break
optimizer.finish()
print(
    "ended", hashlib.sha1(torch.cat([p.detach().float().flatten() for p in network.parameters()]).numpy()).hexdigest()
)
