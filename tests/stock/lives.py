"""A stock DDP script that trains until the file "stop" exists, or does what its argument says."""

import datetime
import hashlib
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

habit, rank, told = sys.argv[1], int(os.environ["RANK"]), []
for number in (signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda *_: told.append(True))
if habit == "late" and rank == 1:
    while not Path("rank 0 went on").exists():
        time.sleep(0.1)
    time.sleep(float(sys.argv[2]))
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=float(os.environ.get("TIMEOUT", 1800))))
Path(f"rank {rank} went on").write_text(str(os.getpid()))
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(512, 512))
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
torch.manual_seed(rank)
for step in range(int(os.environ.get("STEPS", 1 << 30))):
    if (step, rank) == (3, 1) and habit == "stuck":
        time.sleep(600)
    if (step, rank) == (3, 1) and habit == "exits":
        sys.exit(int(sys.argv[2]))
    dist.all_reduce(stops := torch.tensor(len(told) + Path("stop").exists())) if habit != "stuck" else (stops := 0)
    inputs = torch.randn(8, 512)
    (model(inputs) - inputs).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}")
    if stops:
        break
    time.sleep(0.02)
if rank == 0:
    torch.save([model.state_dict(), optimizer.state_dict()], "checkpoint.pt")
print("ended with", hashlib.sha1(model.module.weight.detach().numpy()).hexdigest())
dist.destroy_process_group()
