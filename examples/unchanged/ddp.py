"""A plain DDP script: torchrun --nproc-per-node 2 examples/unchanged/ddp.py [STEPS]"""

import os
import statistics
import sys
import time

import task
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler


def main() -> None:
    steps, device = int(sys.argv[1]) if sys.argv[1:] else 60, torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    model = DistributedDataParallel(task.new_model().to(device))
    optimizer = torch.optim.AdamW(model.parameters(), task.LEARNING_RATE)
    samples, seconds = task.dataset(steps * task.BATCH * dist.get_world_size()), []
    for (rows,) in DataLoader(samples, task.BATCH, sampler=DistributedSampler(samples)):
        started = time.perf_counter()
        loss = task.loss_on(model, rows)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # waits for a GPU
        seconds.append(time.perf_counter() - started)
    task.report(model.module)
    print(f"median step {1000 * statistics.median(seconds):.0f} ms")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
