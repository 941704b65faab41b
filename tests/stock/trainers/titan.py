"""torchtitan's own trainer, with what it asks of a GPU answered for a CPU. It takes torchtitan's arguments."""

import sys
import types
from unittest import mock

import torch

sys.modules["torchtitan.models.moe.kernels"] = types.SimpleNamespace(generate_permute_indices=None)  # it needs Triton
vars(torch.cpu).update(
    reset_peak_memory_stats=lambda: None,
    empty_cache=lambda: None,
    get_device_name=lambda _: "cpu",
    current_device=lambda: 0,
    get_device_properties=lambda _: types.SimpleNamespace(total_memory=1 << 34),
    memory_stats=lambda _: {},
)
with mock.patch("torch._utils._get_available_device_type", lambda: "cpu"):
    from torchtitan import train


class Trainer(train.Trainer):
    def train(self):
        for module in self.model_parts[0].modules():
            getattr(module, "set_force_sum_reduction_for_comms", bool)(True)  # Gloo has no PREMUL_SUM
        super().train()

    def close(self):
        weights = [parameter.full_tensor().flatten() for parameter in self.model_parts[0].parameters()]
        torch.save(torch.cat(weights), f"weights.{torch.distributed.get_rank()}")
        super().close()


train.main(Trainer)
