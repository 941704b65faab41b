"""Rank 1 dies while every kind of wrapper has work under way. Rank 0 then saves them all, and resumes alone."""

import io
import os
import sys

import torch

import psrt
import psrt.torch as ps
from psrt.torch.cross_barrier import CrossBarrier

PACES = {
    "first-k": ps.FirstK(1),
    "async": ps.Async(),
    "streaming": ps.LocalSteps(4, lr=0.7, momentum=0.1, fragments=2, delay=4),
    "quorum": ps.LocalSteps(4, lr=1, momentum=0, fragments=2, delay=4, quorum=1),
    "auto": "auto",
}


def build(kind):
    torch.manual_seed(0)
    width = 20_000 if kind == "crossing" else 200
    model = network = torch.nn.Sequential(torch.nn.Linear(200, width), torch.nn.Linear(width, 200))
    optimizer = torch.optim.Adam(network.parameters())
    if kind == "ddp":
        model = ps.DistributedDataParallel(network, compression="topk")
    elif kind.startswith("crossing"):
        CrossBarrier(network, optimizer)
    else:
        ps.DistributedOptimizer(optimizer, network.named_parameters(), "topk", pace=PACES.get(kind))
    return model, optimizer


def step(model, optimizer, applies=True):
    optimizer.zero_grad()
    model(torch.randn(4, 200)).square().mean().backward()
    if applies:
        optimizer.step()


ps.init()
wrapped = {kind: build(kind) for kind in ("ddp", "optimizer", "crossing", "crossing before step", *PACES)}
for pair in wrapped.values():
    for _ in range(7):
        step(*pair)
ps.barrier()
try:
    step(*wrapped["crossing before step"], applies=False), step(*wrapped["crossing"])
    if ps.rank() == 1:  # with most of its last gradients unsent
        os._exit(0)
    step(*wrapped["streaming"]), step(*wrapped["ddp"])
    sys.exit("the death went unnoticed")
except psrt.PeerLostError:
    saved = io.BytesIO()
    torch.save({kind: [part.state_dict() for part in pair] for kind, pair in wrapped.items()}, saved)
ps.shutdown()

for name in [name for name in os.environ if name.startswith(("DMLC_", "BYTEPS_")) or name in ("RANK", "WORLD_SIZE")]:
    del os.environ[name]
for kind, states in torch.load(io.BytesIO(saved.getvalue())).items():
    for part, state in zip(pair := build(kind), states, strict=True):
        part.load_state_dict(state)
    assert all(map(torch.equal, pair[0].parameters(), wrapped[kind][0].parameters())), kind
    step(*pair)
    assert all(
        torch.allclose(a, b, atol=0.01)
        for a, b in zip(pair[0].parameters(), wrapped[kind][0].parameters(), strict=True)
    ), kind
print("resumed")
