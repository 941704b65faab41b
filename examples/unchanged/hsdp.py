"""A plain HSDP script, which shards inside each machine and replicates between machines."""

import os

import task
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

STEPS = 40


def main() -> None:
    size, local_size = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
    device = "cuda" if torch.cuda.is_available() else "cpu"
    mesh = init_device_mesh(device, (size // local_size, local_size), mesh_dim_names=("replicate", "shard"))
    model = task.new_model()
    for module in (*(layer for layer in model if isinstance(layer, torch.nn.Linear)), model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), task.LEARNING_RATE)
    samples = task.dataset(STEPS * task.BATCH * size)
    for (rows,) in DataLoader(samples, task.BATCH, sampler=DistributedSampler(samples)):
        task.loss_on(model, rows).backward()
        optimizer.step()
        optimizer.zero_grad()
    task.report(model)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
