"""Seeing ZeroRedundancyOptimizer step its own parameters, and broadcasting them in its place."""

from collections.abc import Callable
from typing import Any

from psrt.torch._patches.patching import Original, around, before, once
from psrt_autoload.imports import when_imported


@once
def around_steps(before_step: Callable[[Any], None], broadcasts: Callable[[Any], bool]) -> None:
    """Both get the optimizer. Unless the second returns True, torch broadcasts."""

    def patch(module: Any) -> None:
        before(module.ZeroRedundancyOptimizer, "_local_step", "self", before_step)

        @around(module.ZeroRedundancyOptimizer, "_sync_params", "self")
        def sync(original: Original, self: Any) -> None:
            if not broadcasts(self):
                original(self)

    when_imported("torch.distributed.optim.zero_redundancy_optimizer", patch)
