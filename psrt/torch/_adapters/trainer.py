"""The end of a run of Hugging Face's Trainer. Import it only where transformers is in use."""

from typing import Any

import torch
from transformers import TrainerCallback

from psrt.torch._adapters.model_steps import finish_all


class MergingCallback(TrainerCallback):
    """Ends any local steps before the last evaluation and checkpoint, or else when training stops early."""

    def on_step_end(self, arguments: Any, state: Any, control: Any, *, model: torch.nn.Module, **__: Any) -> None:
        if control.should_training_stop:
            finish_all(model)

    def on_train_end(self, arguments: Any, *_: Any, model: torch.nn.Module, **__: Any) -> None:
        if not arguments.load_best_model_at_end:
            finish_all(model)
