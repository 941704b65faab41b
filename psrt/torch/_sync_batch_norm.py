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
        values = input.to(torch.promote_types(input.dtype, torch.float32))
        count, total, squares = push_pull(self._sums(values), average=False)
        mean = total / count.clamp(min=1)
        variance = (squares / count.clamp(min=1) - mean.square()).clamp(min=0)
        self._track(mean.detach(), (variance * count / (count - 1).clamp(min=1)).detach(), count[0] > 0)

        def per_channel(vector: torch.Tensor) -> torch.Tensor:
            return vector.to(values.dtype).view(-1, *[1] * (input.dim() - 2))

        scale = (variance + self.eps).rsqrt()
        output = (values - per_channel(mean)) * per_channel(scale if self.weight is None else scale * self.weight)
        return (output if self.bias is None else output + per_channel(self.bias)).to(input.dtype)

    def _sums(self, values: torch.Tensor) -> torch.Tensor:
        """Each channel's count, sum and sum of squares. In float64, since the variance is a difference of two."""
        others, count = [0, *range(2, values.dim())], values.numel() // self.num_features
        variance, mean = torch.var_mean(values, others, correction=0) if count else [values.sum(others)] * 2
        variance, mean = variance.double(), mean.double()
        return count * torch.stack([torch.ones_like(mean), mean, variance + mean.square()])

    def _track(self, mean: torch.Tensor, variance: torch.Tensor, any_values: torch.Tensor) -> None:
        """It reads no value on the host, which would wait for the GPU."""
        if self.running_mean is None or self.running_var is None or self.num_batches_tracked is None:
            return
        self.num_batches_tracked += any_values
        weight = any_values.double()
        weight = weight / self.num_batches_tracked.clamp(min=1) if self.momentum is None else weight * self.momentum
        for running, value in ((self.running_mean, mean), (self.running_var, variance)):
            running.lerp_(value.to(running.dtype), weight.to(running.dtype))
