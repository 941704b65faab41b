"""FSDP2 over all ranks. Prints a digest of its shards after each step, until FOLDER/stop exists, or for STEPS steps."""

import hashlib
import itertools
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import psrt.torch as ps

dist.init_process_group("psrt")
mesh = dist.device_mesh.init_device_mesh("cpu", (ps.size(),))
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(256, 512), nn.Tanh(), nn.Linear(512, 256))
for module in (model[0], model):
    fully_shard(module, mesh=mesh)
ps.register_hook(model, "rotate")
optimizer = torch.optim.AdamW(model.parameters())
for step in itertools.count():
    is_last = step == int(os.environ.get("STEPS", -1)) or Path(sys.argv[1], "stop").exists()
    if ps.push_pull(torch.tensor([float(is_last)]), name="stop").item():
        break
    x = torch.randn(4, 256, generator=torch.Generator().manual_seed(100 * step + ps.rank()))
    (model(x) - x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    own = torch.cat([parameter.to_local().detach().flatten() for parameter in model.parameters()])
    print(f"step {step} {hashlib.sha1(own.numpy()).hexdigest()}", flush=True)
