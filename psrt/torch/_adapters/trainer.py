"""Local steps under Hugging Face's Trainer. Import it only where transformers is in use."""

from typing import Any

import torch
from transformers import TrainerCallback

from psrt.torch._adapters.model_steps import merge_local_steps


class MergingCallback(TrainerCallback):
    """Merges any local steps before each evaluation and checkpoint, and at the end."""

    def on_step_end(self, arguments: Any, state: Any, control: Any, *, model: torch.nn.Module, **__: Any) -> None:
        if control.should_training_stop or control.should_evaluate or control.should_save:
            merge_local_steps(model)

    on_epoch_end = on_step_end

    def on_train_end(self, arguments: Any, *_: Any, model: torch.nn.Module, **__: Any) -> None:
        if not arguments.load_best_model_at_end:
            merge_local_steps(model)
