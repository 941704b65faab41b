"""Lightning: `Trainer(strategy=PsrtStrategy())`."""

import os
from typing import Any

from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy

import psrt.torch as ps
from psrt import config
from psrt.torch._adoption import models, optimizers
from psrt.torch._codecs.choice import choose_for_model
from psrt.torch._runtime import sessions

__all__ = ["PsrtStrategy"]


class _PsrtEnvironment(LightningEnvironment):
    """Under psrt's own launchers the processes exist already, and psrt knows their ranks."""

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def world_size(self) -> int:
        return ps.size()

    def global_rank(self) -> int:
        return ps.rank()

    def local_rank(self) -> int:
        return ps.local_rank()

    def node_rank(self) -> int:
        return sessions.current().engine.config.machine


class PsrtStrategy(DDPStrategy):
    """`DDPStrategy`, with all its arguments, whose gradients go through psrt. Checkpoints hold the codecs' state.

    `compression` defaults to `PSRT_COMPRESSION`, and then to "auto".
    """

    def __init__(self, compression: Any = None, **kwargs: Any) -> None:
        if compression is not None:
            choose_for_model(compression)  # fail before waiting for the other ranks
        if config.parse(os.environ).describes_a_job:
            ps.init()
            kwargs.setdefault("cluster_environment", _PsrtEnvironment())
        super().__init__(**kwargs)
        self.compression = compression

    def configure_ddp(self) -> None:
        models.adopt(self.model, self.compression)
        super().configure_ddp()

    def setup_optimizers(self, trainer: Any) -> None:
        super().setup_optimizers(trainer)
        for optimizer in self.optimizers:
            optimizers.notice(optimizer)
