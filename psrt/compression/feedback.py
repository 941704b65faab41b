"""Error feedback in two phases, because a loss scaler may skip a step after its rounds have run."""

from typing import NamedTuple

import numpy as np


class Residual(NamedTuple):
    """fp32 values for the whole tensor, as bytes: what is owed, and where a round writes what it leaves."""

    owed: memoryview
    candidate: memoryview


class ResidualStore:
    """Each tensor's residual. A push with a later step count says that the last round was kept."""

    def __init__(self) -> None:
        self._entries: dict[str, tuple[int, Residual]] = {}

    def begin(self, name: str, length: int, step: int) -> Residual:
        last_step, residual = self._entries.get(name, (step, None))
        if residual is None or len(residual.owed) != 4 * length:
            # Zero pages cost nothing until touched, so a process pays only for the chunks that it owns.
            residual = Residual(*(np.zeros(4 * length, np.uint8).data for _ in range(2)))
        elif step != last_step:
            residual = Residual(owed=residual.candidate, candidate=residual.owed)
        self._entries[name] = step, residual
        return residual
