"""Leaving tensors out of DDP's first broadcast."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from psrt.torch._patches.patching import Original, around, once


@once
def leave_out(to_skip: Callable[[torch.nn.Module, dict[str, Any], Any], Iterable[str]]) -> None:
    """`to_skip` gets the module, the tensors that would be sent and the process group, and returns names."""

    @around(sys.modules[DistributedDataParallel.__module__], "_sync_module_states", "module process_group")
    def broadcast(original: Original, module: Any, process_group: Any, **options: Any) -> None:
        ignored = options.pop("params_and_buffers_to_ignore")
        buffers = module.named_buffers() if options.get("broadcast_buffers", True) else ()
        sent = {name: tensor for name, tensor in (*module.named_parameters(), *buffers) if name not in ignored}
        skipped = {*ignored, *to_skip(module, sent, process_group)}
        original(module=module, process_group=process_group, params_and_buffers_to_ignore=skipped, **options)
