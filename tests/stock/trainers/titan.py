"""torchtitan's own trainer, with what it asks of a GPU answered for a CPU. It takes torchtitan's arguments."""

import types

import torch
from torchtitan.tools import utils

utils.device_type = "cpu"
utils.device_module = types.SimpleNamespace(
    **dict.fromkeys(["set_device", "reset_peak_memory_stats", "empty_cache", "synchronize"], lambda *_: None),
    get_device_name=lambda _: "cpu",
    current_device=lambda: 0,
    get_device_properties=lambda _: types.SimpleNamespace(total_memory=1 << 34),
    memory_stats=lambda _: {},
)

from torchtitan import train  # noqa: E402


class Trainer(train.Trainer):
    def close(self):
        weights = [parameter.full_tensor().flatten() for parameter in self.model_parts[0].parameters()]
        torch.save(torch.cat(weights), f"weights.{torch.distributed.get_rank()}")
        super().close()


train.main(Trainer)
