"""Fine-tunes distilgpt2 on Python's reference manual, sharded inside each machine and compressed between them.

psrt run --workers 2 --local-size 2 --servers 2 -- python examples/sharded.py
"""

import argparse
from pydoc_data.topics import topics

import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import psrt.torch as ps

MODEL, LENGTH, HELD_OUT, BATCH = "distilbert/distilgpt2", 64, 8, 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--compression", default="rotate")
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.distributed.init_process_group("nccl" if device == "cuda" else "gloo")  # FSDP's own traffic
    ps.init()
    if device == "cuda":
        torch.cuda.set_device(ps.local_rank())
    shape = ps.size() // ps.local_size(), ps.local_size()
    mesh = init_device_mesh(device, shape, mesh_dim_names=("replicate", "shard"))

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    for module in (*model.transformer.h, model):
        fully_shard(module, mesh=mesh)
    ps.register_hook(model, compression=options.compression)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = torch.tensor(tokenizer(" ".join(" ".join(topics.values()).split()), verbose=False)["input_ids"])
    rows = tokens.unfold(0, LENGTH, LENGTH)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))].to(device)

    def report(when: str) -> None:
        with torch.no_grad():
            loss = model.eval()(rows[:HELD_OUT], labels=rows[:HELD_OUT]).loss
        if ps.local_rank() == 0:
            print(f"{when}: loss {loss:.6f}")

    report("before")
    model.train()
    for batch in rows[HELD_OUT:][ps.rank() :: ps.size()].split(BATCH)[: options.steps]:
        model(batch, labels=batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    report("after")


if __name__ == "__main__":
    main()
