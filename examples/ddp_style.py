"""A torch DDP script, of which psrt changes one import.

psrt run --workers 2 --servers 1 -- python examples/ddp_style.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from psrt.torch import DistributedDataParallel  # was: from torch.nn.parallel import DistributedDataParallel


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    points = torch.randn(2048, 16)
    dataset = TensorDataset(points, (points[:, 0] * points[:, 1] > 0).long())
    sampler: DistributedSampler[int] = DistributedSampler(dataset)
    network = nn.Sequential(nn.Linear(16, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 2))
    model = DistributedDataParallel(network)  # compression="rotate:bits=2", or set PSRT_COMPRESSION
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)

    def report(when: str) -> None:
        with torch.no_grad():
            print(f"{when}: loss {nn.functional.cross_entropy(network(points), dataset.tensors[1]):.6f}")

    report("before")
    for epoch in range(5):
        sampler.set_epoch(epoch)
        for inputs, labels in DataLoader(dataset, batch_size=32, sampler=sampler):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
    report("after")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
