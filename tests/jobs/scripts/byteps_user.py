"""Knows only BytePS's names."""

import byteps.torch as bps
import byteps.torch.cross_barrier as crossing
import torch
from byteps.torch.compression import Compression
from byteps.torch.ops import push_pull_async, synchronize
from byteps.torch.parallel import DistributedDataParallel

bps.init()
model = torch.nn.Linear(1, 1, bias=False)
wrapped = DistributedDataParallel(model, compression=Compression.fp16)
wrapped(torch.tensor([2.0 * bps.rank()])).backward()
total = synchronize(push_pull_async(torch.ones(1), average=False, name="ones"))
print(f"gradient {model.weight.grad.item()}, total {total.item()}, size {crossing.size()}")
assert Compression is bps.Compression and DistributedDataParallel is bps.parallel.DistributedDataParallel
