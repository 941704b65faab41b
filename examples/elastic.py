"""Training that goes on when a worker dies, and takes in one that starts later.

PSRT_MIN_WORKERS=1 psrt run --workers 3 -- python examples/elastic.py    # then kill one of the workers
"""

import os

import torch
from torch.utils.data import DataLoader, TensorDataset

import psrt.torch as ps
from psrt.torch import elastic

ps.init()
torch.manual_seed(0)
inputs = torch.randn(4096, 64)
dataset = TensorDataset(inputs, (inputs @ torch.randn(64, 10)).argmax(1))
network = torch.nn.Sequential(torch.nn.Linear(64, 512), torch.nn.ReLU(), torch.nn.Linear(512, 10))
model = ps.DistributedDataParallel(network, compression="rotate")
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
sampler = elastic.Sampler(len(dataset), batch_size=32)
loader = DataLoader(dataset, batch_sampler=sampler)

state = elastic.State(model=model, optimizer=optimizer, sampler=sampler, step=0)
while sampler.epoch < 20:
    loss = torch.tensor(torch.nan)  # a newcomer may arrive at the very end of an epoch
    for features, labels in state.batches(loader):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(features), labels)
        loss.backward()
        optimizer.step()
        state.step += 1
    print(f"epoch {sampler.epoch}: step {state.step}, {ps.size()} ranks, pid {os.getpid()}, loss {loss.item():.3f}")
