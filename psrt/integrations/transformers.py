"""Hugging Face's `Trainer`: `Trainer(..., callbacks=[PsrtCallback()])`."""

from typing import Any

import torch
import torch.distributed as dist

from psrt import log
from psrt.torch._adapters.model_steps import pace_of_model
from psrt.torch._adapters.trainer import MergingCallback
from psrt.torch._adoption import models, optimizers, watching
from psrt.torch._replica.choice import choose_for_model

__all__ = ["PsrtCallback"]


class PsrtCallback(MergingCallback):
    """Sends the gradients of Trainer's DDP or FSDP2 model through psrt. Its checkpoints then hold the codecs' state.

    `compression` defaults to `PSRT_COMPRESSION`, and then to "auto"; `pace` to `PSRT_PACE`, and then to lockstep.
    """

    def __init__(self, compression: Any = None, pace: Any = None) -> None:
        if compression is not None:
            choose_for_model(compression)  # fail before the model loads
        pace_of_model(pace)
        self.compression, self.pace = compression, pace

    def on_init_end(self, *_: Any, model: torch.nn.Module, **__: Any) -> None:
        if dist.is_initialized():
            watching.adopt(model, self.compression, self.pace)

    def on_train_begin(self, *_: Any, model: torch.nn.Module, optimizer: Any, **__: Any) -> None:
        """The callback may have been added late, and `model_init` makes a new model."""
        self.on_init_end(model=model)
        optimizers.notice(getattr(optimizer, "optimizer", optimizer))  # inside Accelerate's wrapper
        self._has_looked = False

    def on_step_end(self, arguments: Any, *rest: Any, model: torch.nn.Module, **__: Any) -> None:
        super().on_step_end(arguments, *rest, model=model)
        if not self._has_looked and not models.was_found(model) and arguments.process_index == 0:
            log.logger.warning("PsrtCallback does nothing, since Trainer uses neither DDP nor FSDP2 in this job")
        self._has_looked = True
