"""A rank under torchrun, srun or mpirun. Reports its place, then does what its argument says."""

import json
import os
import signal
import sys
import time

import torch
import torch.distributed as dist

import psrt.torch as ps
from psrt.torch._runtime import sessions

mode = sys.argv[1]
if mode == "backend":
    dist.init_process_group("psrt")
ps.init()
total = ps.push_pull(torch.full((100_000,), ps.rank() + 1.0), average=False)
report = {
    "rank": ps.rank(),
    "torch_rank": dist.get_rank(),
    "local": [ps.local_rank(), ps.local_size()],
    "totals": total.unique().tolist(),
    "pid": os.getpid(),
    "services": [service.pid for service in sessions.current()._services],
}
os.write(1, f"report {json.dumps(report)}\n".encode())
ps.barrier()
while mode == "stay-with-others" and ps.size() > 1:
    time.sleep(0.1)
    ps.barrier()
if mode == "die-once" and ps.rank() == 0 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    os.kill(os.getpid(), signal.SIGKILL)
if mode == "stay":
    time.sleep(60)
ps.barrier()
