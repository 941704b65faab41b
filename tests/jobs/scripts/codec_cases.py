"""A model whose gradients are known, and the specs that it is run through."""

import numpy as np
import torch

import psrt.torch as ps
from psrt.compression.registry import codec_names

SHAPES = {"matrix": (400, 384), "table": (210, 100), "bias": (50,)}
UNUSED_ROWS = slice(3, 200, 7)  # of the table
STEPS = 3
WRAPPERS = ("ddp", "optimizer")
COMPOSED = [
    "topk:feedback=worker", "onebit:feedback=server", "rotate:feedback=1", "quant:feedback=1,bits=3", "topk:values=8",
    "topk:downlink=union", "topk:downlink=none", "rotate:downlink=topk,downlink.ratio=0.2", "adaq:downlink=union",
    "quant:downlink=u8bit", "efsignsgd:momentum=0.5", "dgc:momentum=0.9,warmup=0", "dgc:warmup=2,clip=0.1",
    "dgc:clip=rms", "powersgd:warmup=1,momentum=0.5", "thc:dense_warmup=1,bits=2", "onebit:warmup=2",
    "randomk:rescale=1", "onebit:beta=0.5,gamma=2.0", "dithering:levels=3,partition=natural", "none:momentum=0.9",
    "threshold:threshold=1000.0", "threshold:feedback=0", "sparse:block=8",
]  # fmt: skip


def cases():
    return [*codec_names(), *COMPOSED]


def gradient(name, rank, step):
    values = (
        np.random.default_rng([list(SHAPES).index(name), rank, step]).standard_normal(SHAPES[name], np.float32) / 200
    )
    if name == "table":
        values[UNUSED_ROWS] = 0
    return values


class Known(torch.nn.Module):
    def __init__(self):
        super().__init__()
        for name, shape in SHAPES.items():
            self.register_parameter(name, torch.nn.Parameter(torch.zeros(shape)))

    def forward(self, gradients):
        return sum((parameter * gradients[name]).sum() for name, parameter in self.named_parameters())


class Probe:
    def __init__(self, wrapper, compression, **sgd):
        self.network = self.model = Known()
        self.optimizer = torch.optim.SGD(self.network.parameters(), lr=1.0, **sgd)
        if wrapper == "ddp":
            self.model = self.control = ps.DistributedDataParallel(self.network, compression=compression)
        else:
            self.control = ps.DistributedOptimizer(self.optimizer, self.network.named_parameters(), compression)

    def loss(self, step, poisoned=False):
        """Only the last rank overflows, in one element of one tensor."""
        gradients = {name: torch.from_numpy(gradient(name, ps.rank(), step)) for name in SHAPES}
        if poisoned and ps.rank() == ps.size() - 1:
            gradients[list(SHAPES)[::-1][step % 3]].view(-1)[17] = torch.inf
        return self.model(gradients)

    def backward(self, step, poisoned=False, scale=1.0):
        self.optimizer.zero_grad()
        (self.loss(step, poisoned) * scale).backward()
        return {name: parameter.grad.clone() for name, parameter in self.network.named_parameters()}

    @property
    def finite(self):
        return all(parameter.grad.isfinite().all() for parameter in self.network.parameters())
