"""Seeing any module called, now and then. Each of torch's own hooks has a new key, on which compiled code depends."""

import warnings
from collections.abc import Callable

import torch

from psrt.torch import _compat
from psrt.torch._patches.patching import require


class TrainingCalls:
    """`callback` gets each module that is called with gradients outside compiled code, while this is switched on."""

    def __init__(self, callback: Callable[[torch.nn.Module], None]) -> None:
        call = _compat.untraced(callback)

        def hook(module: torch.nn.Module, _: object) -> None:
            if torch.is_grad_enabled() and not torch.compiler.is_compiling():
                call(module)

        handle = require(torch.nn.modules.module, "register_module_forward_pre_hook", "hook")(hook)
        self._hooks, self._key, self._hook = handle.hooks_dict_ref(), handle.id, hook
        self.switch(False)
        # A compiled module calls it twice, which does no harm.
        warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global hooks")

    def switch(self, is_on: bool) -> None:
        if is_on:
            self._hooks[self._key] = self._hook
        else:
            self._hooks.pop(self._key, None)
