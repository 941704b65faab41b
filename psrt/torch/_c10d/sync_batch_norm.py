"""Batch normalisation over the batches of all ranks."""

import torch

from psrt.torch import _compat
from psrt.torch.ops import push_pull


class SyncBatchNorm(_compat.BatchNorm):
    """Takes the arguments of torch's BatchNorm layers. Unlike torch's SyncBatchNorm, it also runs on CPUs."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not self.training:
            return super().forward(input)
        self._check_input_dim(input)
        others = [0, *range(2, input.dim())]
        wide = input.double()  # the variance below is a difference of two large sums
        own_count = wide.new_full((self.num_features,), input.numel() // self.num_features)
        count, total, squares = push_pull(torch.stack([own_count, wide.sum(others), wide.square().sum(others)]), False)
        mean = total / count
        variance = (squares / count - mean.square()).clamp(min=0)
        self._track(mean.detach(), (variance * count / (count - 1).clamp(min=1)).detach())

        scale = (variance + self.eps).rsqrt()
        scale = scale if self.weight is None else scale * self.weight
        shift = -mean * scale if self.bias is None else self.bias - mean * scale
        per_channel = (-1, *[1] * (input.dim() - 2))
        return (wide * scale.view(per_channel) + shift.view(per_channel)).to(input.dtype)

    def _track(self, mean: torch.Tensor, variance: torch.Tensor) -> None:
        if self.running_mean is None or self.running_var is None or self.num_batches_tracked is None:
            return
        self.num_batches_tracked += 1
        weight = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean.to(self.running_mean.dtype), weight)
        self.running_var.lerp_(variance.to(self.running_var.dtype), weight)
