"""A stock DDP script that starts its own ranks."""

import sys

import torch
import torch.distributed as dist


def train(rank, port):
    dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    model(torch.full((4,), float(rank))).backward()
    assert model.module.weight.grad.eq(0.5).all()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(train, (sys.argv[1],), 2)
