"""`pace_faults.py PID PID`: kills those two servers in the middle of training, and then its own rank 0."""

import os
import signal
import sys

import torch

import psrt.torch as ps

ps.init()
RANK, STEPS = ps.rank(), 30


def build(pace):
    """Column r of the weight rises with each gradient of rank r."""
    weight = torch.nn.Parameter(torch.full((100_000, 3), 5.0))
    optimizer = ps.DistributedOptimizer(torch.optim.SGD([weight], lr=1.0), pace=pace)
    weight.grad = -torch.eye(3)[RANK].expand_as(weight).contiguous()
    return weight, optimizer


def train(optimizers, victim=None):
    for step in range(STEPS):
        if victim and RANK == 0 and step == 10:
            os.kill(victim, signal.SIGKILL)
        for optimizer in optimizers:
            optimizer.step()
    for optimizer in optimizers:
        optimizer.finish()


def assert_identical(weight):
    mean = ps.push_pull(weight.detach().double())
    assert torch.equal(mean.float(), weight)


weight, optimizer = build(ps.Async())
train([optimizer], int(sys.argv[1]))
assert (weight == 5 + STEPS).all() and optimizer.rounds == 3 * STEPS

weight, optimizer = build(ps.FirstK(2))
train([optimizer], int(sys.argv[2]))
torch.testing.assert_close((weight.detach() - 5).sum(1), torch.full((100_000,), float(optimizer.rounds)))
assert_identical(weight)

weights, optimizers = zip(*map(build, [ps.Async(), ps.FirstK(3), ps.LocalSteps(4, lr=1, momentum=0)]), strict=True)
train(optimizers, os.getpid())
assert (weights[0] == torch.tensor([15.0, 5 + STEPS, 5 + STEPS])).all()
train(optimizers)  # a run can start without rank 0
assert (weights[0][:, 1:] == 5 + 2 * STEPS).all()
for weight in weights:
    assert weight[0, 1] > 25
    assert_identical(weight)
for spec in ("thc:bits=8", "powersgd", "powersgd:warmup=5", "rotate:bits=4"):  # a sum is of those who are left
    total = ps.push_pull(torch.ones(256, 256), average=False, name=spec, compression=spec)
    assert abs(total.mean() - 2) < 0.1, spec
print("all is accounted for")
