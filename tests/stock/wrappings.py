"""The ways in which scripts spread a model over two machines of two ranks."""

import contextlib
import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.experts = nn.Linear(128, 128), nn.Linear(128, 128)
        self.norm, self.head = nn.LayerNorm(128), nn.Linear(128, 128)
        self.run = lambda layer, x: layer(x)

    def forward(self, x):
        return self.head(self.norm(self.run(self.experts, self.first(x).tanh()))) + 0

    def __getstate__(self):
        return {**vars(self), "run": None}

    def __setstate__(self, state):
        super().__setstate__({**state, "run": lambda layer, x: layer(x)})


@functools.cache
def mesh():
    return dist.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))


@functools.cache
def own_group():
    return dist.new_group()


def ddp(net):
    return DistributedDataParallel(net, bucket_cap_mb=0.05)


def ddp_with_views(net):
    return DistributedDataParallel(net, gradient_as_bucket_view=True, find_unused_parameters=True)


def ddp_with_static_graph(net):
    return DistributedDataParallel(net, static_graph=True, process_group=own_group())


def replicated(net):
    from torch.distributed._composable import replicate

    return replicate(net)


def _shard(*parts):
    from torch.distributed.fsdp import fully_shard

    for modules, its_mesh in parts:
        fully_shard(modules, mesh=its_mesh)
    return modules


def hsdp(net):
    return _shard((net.first, mesh()), (net.experts, mesh()), (net, mesh()))


def hsdp_with_a_list(net):
    return _shard((net.first, mesh()), ([net.norm, net.head], mesh()), (net, mesh()))


def hsdp_with_experts(net):
    return _shard((net.experts, mesh()._flatten("all")), (net.head, mesh()), (net, mesh()))


def fsdp(net):
    everyone = mesh()._flatten("all")
    return _shard((net.first, everyone), (net.experts, everyone), ([net.norm, net.head], everyone), (net, everyone))


DDP = [ddp, ddp_with_views, ddp_with_static_graph, replicated]
HSDP = [hsdp, hsdp_with_a_list, hsdp_with_experts]


@contextlib.contextmanager
def without_sync(model):
    if hasattr(model, "no_sync"):
        with model.no_sync():
            yield
        return
    model.set_requires_gradient_sync(False)
    yield
    model.set_requires_gradient_sync(True)


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


def weights(model):
    if hasattr(model, "reshard"):
        model.reshard()
    return torch.cat([whole(parameter).flatten() for parameter in model.parameters()])
