"""Lightning: `Trainer(strategy=PsrtStrategy())`, for `lightning` and for `pytorch_lightning`."""

import functools
import importlib
import os
import sys
from typing import Any

import psrt.torch as ps
from psrt import config
from psrt.torch._adapters.model_steps import merge_local_steps, pace_of_model
from psrt.torch._adoption import optimizers, watching
from psrt.torch._replica.choice import choose_for_model
from psrt.torch._runtime import sessions

__all__ = ["PsrtStrategy"]

_PACKAGES = "lightning.pytorch", "pytorch_lightning"  # each accepts only its own copy of a class


def _scripts_package() -> str:
    return next((name for name in _PACKAGES if name in sys.modules), _PACKAGES[0])


@functools.cache
def _joined(own: type, package: str, module: str, base: str) -> type:
    return type(own.__name__, (own, getattr(importlib.import_module(f"{package}.{module}"), base)), {"_own": own})


class _PsrtEnvironment:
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


class MergeLocalSteps:
    """Before each validation and the last checkpoint, or else when training stops early."""

    def __reduce__(self) -> tuple[Any, ...]:
        return merging_callback, (vars(self)["package"],)

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        is_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
        if (is_last_epoch and trainer.is_last_batch) or 0 < trainer.max_steps <= trainer.global_step:
            merge_local_steps(module)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        if trainer.current_epoch + 1 == trainer.max_epochs:
            merge_local_steps(module)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        merge_local_steps(module)

    on_validation_start = on_train_end


def merging_callback(package: str) -> Any:
    callback = _joined(MergeLocalSteps, package, "callbacks", "Callback")()
    callback.package = package
    return callback


def _blank(own: type, package: str) -> Any:
    strategy: Any = object.__new__(_joined(own, package, "strategies", "DDPStrategy"))
    strategy._package = package
    return strategy


class PsrtStrategy:
    """`DDPStrategy`, with all its arguments, whose gradients go through psrt. Checkpoints hold the codecs' state.

    `compression` defaults to `PSRT_COMPRESSION`, and then to "auto"; `pace` to `PSRT_PACE`, and then to lockstep.
    `package` is that of the Trainer, and is needed only if the script has imported both.
    """

    _package: str
    _own: type
    model: Any
    optimizers: list[Any]

    def __new__(cls, *_: Any, package: str | None = None, **__: Any) -> Any:
        return _blank(vars(cls).get("_own", cls), package or _scripts_package())

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (self._own, self._package), vars(self)

    def __init__(self, compression: Any = None, package: str | None = None, pace: Any = None, **kwargs: Any) -> None:
        if compression is not None:
            choose_for_model(compression)  # fail before waiting for the other ranks
        pace_of_model(pace)
        if config.parse(os.environ).describes_a_job:
            ps.init()
            environment = _joined(_PsrtEnvironment, self._package, "plugins.environments", "LightningEnvironment")
            kwargs.setdefault("cluster_environment", environment())
        super().__init__(**kwargs)
        self.compression, self.pace = compression, pace

    def configure_ddp(self) -> None:
        watching.adopt(self.model, self.compression, self.pace)
        callbacks = self.model.trainer.callbacks
        if pace_of_model(self.pace) and not any(isinstance(callback, MergeLocalSteps) for callback in callbacks):
            callbacks.insert(0, merging_callback(self._package))
        super().configure_ddp()  # type: ignore[misc]

    def setup_optimizers(self, trainer: Any) -> None:
        super().setup_optimizers(trainer)  # type: ignore[misc]
        for optimizer in self.optimizers:
            optimizers.notice(optimizer)
