"""A plain torchrun script that trains a byte-level GPT in several ways, on NCCL if there is a GPU.

Each rank prints a line of JSON for each way.
"""

import argparse
import json
import os
import statistics
import time
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

WAYS = "ddp", "autocast", "scaler", "accumulate", "hsdp", "collective"
TEXT = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()))
HELD_OUT = 20_000  # bytes at the start


class Gpt(nn.Module):
    def __init__(self, width: int, depth: int, context: int) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, width), nn.Embedding(context, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, width // 64, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 256)
        self.reduces_in_backward = False

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        x = self.tokens(rows[:, :-1]) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], x.device, x.dtype)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
            if self.reduces_in_backward and x.requires_grad:
                x.register_hook(lambda gradient: dist.all_reduce(gradient.sum()))
        return nn.functional.cross_entropy(self.head(self.norm(x)).float().transpose(1, 2), rows[:, 1:])


def wrapped(model: Gpt, way: str, device: torch.device) -> nn.Module:
    model.reduces_in_backward = way == "collective"
    if way != "hsdp":
        return DistributedDataParallel(model)
    local_size = int(os.environ["LOCAL_WORLD_SIZE"])
    shape = dist.get_world_size() // local_size, local_size
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=("replicate", "shard"))
    policy = MixedPrecisionPolicy(torch.bfloat16 if device.type == "cuda" else None, torch.float32)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    return model


def train(way: str, options: argparse.Namespace, device: torch.device) -> dict[str, Any]:
    torch.manual_seed(0)
    model = wrapped(Gpt(options.width, options.depth, options.context).to(device), way, device)
    optimizer = torch.optim.AdamW(model.parameters(), options.learning_rate, fused=True)
    scaler = torch.amp.GradScaler(device.type, enabled=way == "scaler")
    precision = {"autocast": torch.bfloat16, "scaler": torch.float16}.get(way)
    rows, seconds = TEXT.unfold(0, options.context + 1, 1), []
    generator = torch.Generator().manual_seed(dist.get_rank())
    for step in range(options.steps):
        batch = rows[torch.randint(HELD_OUT, len(rows), (options.batch,), generator=generator)].to(device)
        started = time.perf_counter()
        with torch.autocast(device.type, precision, enabled=precision is not None):
            loss = model(batch)
        scaler.scale(loss).backward()
        if way != "accumulate" or step % 4 == 3:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        loss.item()  # waits for a GPU
        seconds.append(time.perf_counter() - started)
    with torch.no_grad():
        held_out = model(rows[: HELD_OUT - options.context : options.context].to(device)).item()
    return {"way": way, "loss": held_out, "step_seconds": statistics.median(seconds[len(seconds) // 2 :])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ways", nargs="+", choices=WAYS)
    for name, default in {"width": 256, "depth": 4, "context": 64, "batch": 16, "steps": 20}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--learning-rate", type=float, default=3e-4)
    options, device = parser.parse_args(), torch.device("cpu")
    if torch.cuda.is_available():
        rank, gpus = int(os.environ["RANK"]), torch.cuda.device_count()
        if int(os.environ["WORLD_SIZE"]) > gpus:  # NCCL lets ranks share a GPU only if it takes them for hosts
            os.environ["NCCL_HOSTID"] = f"rank {rank}"
        torch.cuda.set_device(device := torch.device("cuda", rank % gpus))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    for way in options.ways:
        print(f"{json.dumps(train(way, options, device))}\n", end="", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
