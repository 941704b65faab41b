"""Small models and batches that several check scripts share."""

import contextlib

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import psrt.torch as ps

WIDTH = 8


def batch(step, rank=None, *shape):
    seed = 100 * step + (ps.rank() if rank is None else rank)
    return torch.randn(shape or (4, WIDTH), generator=torch.Generator().manual_seed(seed))


def mlp(seed=0, width=WIDTH):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(WIDTH, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 2))


class Layers(nn.Module):
    """Runs the layers that `route` lists."""

    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.reentrant = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4)), reentrant

    def forward(self, x, route=(0, 1, 2, 3)):
        for index in route:
            layer = self.layers[index]
            plain = self.reentrant is None
            x = (layer(x) if plain else checkpoint(layer, x.requires_grad_(), use_reentrant=self.reentrant)).tanh()
        return x


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = nn.Embedding(30, WIDTH, sparse=True), nn.Linear(WIDTH, 2)

    def forward(self, x):
        return self.head(self.table((10 * x.abs()).long() % 30))


class Doubling(ps.compression.Compressor):
    """Changes the dtype, the shape and the values, and loses nothing."""

    calls = 0

    @classmethod
    def compress(cls, tensor):
        cls.calls += 1
        return 2 * tensor.double().flatten(), (tensor.dtype, tensor.shape)

    @staticmethod
    def decompress(tensor, ctx):
        return (tensor / 2).to(ctx[0]).view(ctx[1])


def loss_of(output):
    return output.abs().float().square().mean()


def assert_same_on_all_ranks(tensors):
    for tensor in tensors:
        for other in ps.allgather(tensor.detach()[None]):
            assert torch.equal(other, tensor)


@contextlib.contextmanager
def failing_backward(module):
    """Backward runs out of memory as it reaches that module."""

    def fail(gradient):
        raise MemoryError

    with (
        module.register_forward_hook(lambda _, __, out: out.register_hook(fail) and None),
        contextlib.suppress(MemoryError),
    ):
        yield
        raise AssertionError("backward did not fail")
