"""psrt.torch and its modules themselves, so that both names give the same objects."""

import sys

import psrt.torch

for _name in ("compression", "cross_barrier", "ops", "parallel"):
    sys.modules[f"{__name__}.{_name}"] = getattr(psrt.torch, _name)
sys.modules[f"{__name__}.parallel.distributed"] = psrt.torch.parallel
sys.modules[__name__] = psrt.torch
