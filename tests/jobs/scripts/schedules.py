"""A net copies a teacher under learning rates that reach zero. Rank 0 prints each run's last loss."""

import json
import sys

import torch
from torch import nn
from torch.optim import lr_scheduler

import psrt.torch as ps

STEPS = 600
SCHEDULES = {
    "restarts": lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 150),
    "from and to zero": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda t: min(t / 50, (STEPS - t) / 550)),
    "a rate for each group": lambda optimizer: lr_scheduler.LambdaLR(
        optimizer, [lambda t: t // 50 % 2 * (1 - t / STEPS), lambda t: 1 - t / STEPS]
    ),
}


def net(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 128))


def last_loss(schedule, codec):
    teacher, student, samples = net(0).requires_grad_(False), net(1), torch.Generator().manual_seed(ps.rank())
    optimizer = torch.optim.SGD([{"params": student[index].parameters()} for index in (0, 2)], 0.5, momentum=0.9)
    scheduler = SCHEDULES[schedule](optimizer)
    model = ps.DistributedDataParallel(student, compression=codec)
    model.attach(optimizer)
    for _ in range(STEPS):
        x = torch.randn(32, 128, generator=samples)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), teacher(x)).backward()
        optimizer.step()
        scheduler.step()
    x = torch.randn(1000, 128, generator=samples)
    return nn.functional.mse_loss(student(x), teacher(x)).item()


ps.init()
losses = {codec: last_loss(sys.argv[1], codec) for codec in ("none", "topk", "powersgd", "onebit")}
if ps.rank() == 0:
    print("losses", json.dumps(losses))
