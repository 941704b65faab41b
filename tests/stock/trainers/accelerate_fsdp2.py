"""Accelerate's FSDP2 with so many replicas. It saves a full state half way, and goes on from that in a new model."""

import sys

import language
import torch
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, ParallelismConfig, PartialState

PartialState(cpu=True).distributed_type = DistributedType.MULTI_GPU  # Accelerate offers FSDP only there
plugin = FullyShardedDataParallelPlugin(
    fsdp_version=2, auto_wrap_policy="transformer_based_wrap", state_dict_type="FULL_STATE_DICT"
)
for steps in (range(30), range(30, 60)):
    mesh = ParallelismConfig(dp_replicate_size=int(sys.argv[1]), dp_shard_size=4 // int(sys.argv[1]))
    accelerator, model = Accelerator(cpu=True, fsdp_plugin=plugin, parallelism_config=mesh), language.model()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.5))
    if steps.start:
        accelerator.load_state("half")
    for batch in language.rows(60 * 8).view(60, 4, 2, -1)[steps, accelerator.process_index]:
        accelerator.backward(model(batch, labels=batch).loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    if not steps.start:
        accelerator.save_state("half")
        accelerator.wait_for_everyone()
language.save_weights(model)
accelerator.end_training()
