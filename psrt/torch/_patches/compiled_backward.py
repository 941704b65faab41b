"""Compiled autograd drops the callbacks that a hook queues outside its graph."""

import importlib
from typing import Any

import torch

from psrt.torch import _compat
from psrt.torch._patches.patching import Original, around, once


@once
def run_callbacks() -> None:
    compiler = importlib.import_module("torch._dynamo.compiled_autograd").AutogradCompilerInstance

    @around(compiler, "end_capture", "self outputs")
    def end_capture(original: Original, self: Any, outputs: Any) -> tuple[Any, Any]:
        run, compiled = original(self, outputs)

        @torch.compiler.disable(recursive=False)
        def run_with_callbacks(*args: Any) -> Any:
            gradients = run(*args)
            while _compat.after_compiled_backward:
                torch.compiler.disable(_compat.after_compiled_backward.pop(0))()
            return gradients

        return run_with_callbacks, compiled
