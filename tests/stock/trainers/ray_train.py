"""Ray Train on a cluster that is running. The argument is JSON: variables for its workers."""

import json
import os
import sys

import ray
import ray.train.torch
import torch


def train(settings):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(512, 1024), torch.nn.Tanh(), torch.nn.Linear(1024, 512))
    model, rank = ray.train.torch.prepare_model(model), ray.train.get_context().get_world_rank()
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    for batch in torch.randn(60, 32, 512, generator=torch.Generator().manual_seed(rank)):
        (model(batch) - batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.save(torch.nn.utils.parameters_to_vector(model.parameters()), f"{settings['folder']}/weights.{rank}")


ray.init(runtime_env={"env_vars": json.loads(sys.argv[1])})
ray.train.torch.TorchTrainer(
    train,
    train_loop_config={"folder": os.getcwd()},
    scaling_config=ray.train.ScalingConfig(num_workers=2, placement_strategy="STRICT_SPREAD"),
    run_config=ray.train.RunConfig(storage_path=os.getcwd()),
).fit()
