"""The methods by which a wrapper's user steers its compression."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from psrt.compression.codec import RESIDUAL
from psrt.torch import _compression_state
from psrt.torch._codec_choice import choose_for_gradients
from psrt.torch._gradients import Gradients
from psrt.torch._residuals import hand_over, own_elements


class CompressionControl:
    """Call these between steps."""

    def _idle_gradients(self) -> Gradients:
        raise NotImplementedError

    def attach(self, optimizer: torch.optim.Optimizer | None = None, scaler: Any = None) -> None:
        """Lets codecs correct their residuals when the learning rate or the loss scale changes."""
        if scaler is None and hasattr(optimizer, "get_scale"):
            optimizer, scaler = None, optimizer
        self._idle_gradients().attach(optimizer, scaler)

    def set_compression(self, compression: Any) -> None:
        """Every rank calls it at the same step. What the old codecs still owe goes out with the next step."""
        gradients = self._idle_gradients()
        choice = gradients.vetted(choose_for_gradients(compression))
        before = {parameter: gradients.tensor(parameter) for parameter in gradients.names}
        gradients.use(choice)
        changed = {p: old for p, old in before.items() if gradients.tensor(p).codec != old.codec}
        gradients.lineages.update(changed.keys())
        hand_over(gradients, changed)
        gradients.log_summary()

    def compression_state_dict(self) -> dict[str, Any]:
        """The codec state of all workers and servers. One rank may call it alone."""
        return _compression_state.save(self._idle_gradients())

    def load_compression_state_dict(self, state: Mapping[str, Any]) -> None:
        """Every rank calls it with the same state. One that is damaged or does not fit changes nothing."""
        _compression_state.load(self._idle_gradients(), state)

    def residual_ratios(self) -> dict[str, float]:
        """After backward: each residual's norm over its gradient's, on this rank's share. It should level off."""
        gradients, ratios = self._idle_gradients(), {}
        for parameter in gradients.names:
            residual = gradients.snapshot(parameter).arrays.get(RESIDUAL)
            if residual is not None and parameter.grad is not None:
                share = residual[own_elements(gradients, gradients.tensor(parameter), gradients.group.engine.rank)]
                if len(share):
                    owed = math.sqrt(np.einsum("i,i", share, share, dtype=np.float64) * len(residual) / len(share))
                    ratios[gradients.own_name(parameter)] = (
                        float(owed / parameter.grad.double().norm()) if owed else 0.0
                    )
        return ratios


class HookControl(CompressionControl):
    """What `register_hook` returns."""

    def __init__(self, gradients: Gradients) -> None:
        self._gradients = gradients

    def _idle_gradients(self) -> Gradients:
        return self._gradients.settled()
