"""unused_settings.py CASE: sets something that has no effect."""

import sys

import torch
from models import batch, loss_of, mlp
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

import psrt.torch as ps

ps.init()
if sys.argv[1] == "no wrapper":
    ps.push_pull(torch.ones(3))
    sys.exit()
ps.DistributedOptimizer(torch.optim.SGD(mlp().parameters()), compression=ps.Compression.none)
ps.DistributedOptimizer(torch.optim.SGD(mlp().parameters()), pace=ps.LocalSteps(2))
model = ps.DistributedDataParallel(mlp(), compression="onebit")
model.register_comm_hook(None, default_hooks.fp16_compress_hook)
loss_of(model(batch(0))).backward()
ps.DistributedOptimizer(torch.optim.SGD(model.parameters()), None, "rotate", 4)
