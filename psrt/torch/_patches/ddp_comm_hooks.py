"""DDP takes one comm hook, and a script may register its own after psrt has."""

import importlib
from collections.abc import Callable
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from psrt.torch._patches.patching import Original, around, once


@once
def divert(takes: Callable[[Any, Any, Any], bool]) -> None:
    """`takes` gets the model, the state and the hook, and says whether DDP is to see nothing of them."""

    @around(DistributedDataParallel, "register_comm_hook", "self state hook")
    def register(original: Original, self: Any, state: Any, hook: Any) -> None:
        if not takes(self, state, hook):
            original(self, state, hook)

    @around(DistributedDataParallel, "_register_builtin_comm_hook", "self comm_hook_type")
    def register_builtin(original: Original, self: Any, comm_hook_type: Any) -> None:
        hooks = importlib.import_module("torch.distributed.algorithms.ddp_comm_hooks.default_hooks")
        if not takes(self, self.process_group, getattr(hooks, f"{comm_hook_type.name.lower()}_hook")):
            original(self, comm_hook_type)
