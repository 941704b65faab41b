"""torch's DistributedDataParallel, with gradients that travel through psrt's servers."""

import inspect
from typing import Any

import torch

from psrt.torch import _lifecycle, _session
from psrt.torch._codec_choice import codec_of
from psrt.torch._gradients import Gradients
from psrt.torch._hook import psrt_hook
from psrt.torch._process_group import psrt_group_for

__all__ = ["DistributedDataParallel"]

_TorchDDP = torch.nn.parallel.DistributedDataParallel
_BUCKETS = 16
_MIN_BUCKET_MB, _MAX_BUCKET_MB = 1.0, 25.0


def _bucket_mb(module: torch.nn.Module) -> float:
    """Small enough that most gradients leave during backward. Buckets have no bearing on message sizes."""
    known = (p for p in module.parameters() if p.requires_grad and not torch.nn.parameter.is_lazy(p))
    total_mb = sum(parameter.nbytes for parameter in known) / 2**20
    return min(max(total_mb / _BUCKETS, _MIN_BUCKET_MB), _MAX_BUCKET_MB)


class DistributedDataParallel(_TorchDDP):
    """Takes every argument of torch's class, and calls `psrt.torch.init()` if need be.

    `compression` is a spec string such as "rotate:bits=2". It defaults to `PSRT_COMPRESSION`, and then to "none".
    """

    def __init__(self, module: torch.nn.Module, *args: Any, compression: Any = None, **kwargs: Any) -> None:
        if compression is not None:
            codec_of(compression)  # fail before waiting for the other ranks
        _lifecycle.init()
        session = _session.current()
        arguments = inspect.signature(_TorchDDP.__init__).bind(self, module, *args, **kwargs)
        options = arguments.arguments
        if options.get("bucket_cap_mb") is None and not options.get("bucket_cap_mb_list"):
            options["bucket_cap_mb"] = _bucket_mb(module)
        options["process_group"] = group = psrt_group_for(options.get("process_group"))
        _TorchDDP.__init__(*arguments.args, **arguments.kwargs)
        codec = codec_of(session.engine.config.compression if compression is None else compression)
        self._gradients = Gradients(group.group, f"model {session.next_number('model')}", codec)
        self._gradients.add(module.named_parameters())

    def _lazy_init(self) -> None:
        """Runs at the first forward pass. torch allows one hook, so until then the user may register theirs."""
        super()._lazy_init()
        if not self._comm_hooks:
            self._gradients.log_summary()
            self.register_comm_hook(self._gradients, psrt_hook)
