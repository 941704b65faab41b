"""train_transformer.py FOLDER STEPS OPTIMIZER CONTENDER...: saves each rank's outcome for each contender."""

import itertools
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import psrt.torch as ps
from psrt.demo import workload

folder, steps, kind, contenders = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3], sys.argv[4:]
if "gloo" in contenders:
    rank, size = int(os.environ["DMLC_WORKER_ID"]), int(os.environ["DMLC_NUM_WORKER"])
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=size)
ps.init()
corpus, outcomes = workload.Corpus(), {}
for contender in contenders:
    network = workload.new_model(corpus, seed=ps.rank())  # the wrapper must make them equal
    if contender == "gloo":
        model = torch.nn.parallel.DistributedDataParallel(network)
    else:
        model = ps.DistributedDataParallel(network, compression=None if contender == "default" else contender)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9) if kind == "sgd" else workload.new_optimizer(model)
    before = ps.stats()
    for batch in itertools.islice(corpus.batches(ps.rank()), steps):
        workload.loss_on(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    outcomes[contender] = {
        "weights": torch.nn.utils.parameters_to_vector(network.parameters()).detach(),
        "loss": corpus.held_out_loss(network) if ps.rank() == 0 and kind != "sgd" else None,
        **vars(ps.stats() - before),
    }
torch.save(outcomes, folder / f"{ps.rank()}.pt")
ps.shutdown()
if dist.is_initialized():
    dist.destroy_process_group()
