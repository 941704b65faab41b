"""Each rank starts from weights of its own."""

import torch
from models import batch, loss_of, mlp

import psrt.torch as ps

ps.init()
model = mlp(ps.rank())
optimizer = ps.DistributedOptimizer(torch.optim.SGD(model.parameters()), model.named_parameters())
for step in range(3):
    loss_of(model(batch(step))).backward()
    optimizer.step()
