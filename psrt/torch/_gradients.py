"""One model's gradients: their names, codecs and priorities, and which steps were kept."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import torch

from psrt.compression.codec import Codec
from psrt.compression.layout import layout_of
from psrt.log import logger
from psrt.net.messages import Tensor
from psrt.torch._buffers import dtype_name
from psrt.torch._codec_choice import spec_for
from psrt.torch._collectives import Group
from psrt.worker.operation import Operation


class _Entry(NamedTuple):
    name: str
    priority: int


class Gradients:
    def __init__(self, group: Group, prefix: str, codec: Codec) -> None:
        self.group, self._prefix, self._codec = group, prefix, codec
        self._entries: dict[torch.Tensor, _Entry] = {}
        self._kept_steps: Counter[str] = Counter()
        self._step: dict[str, Operation] = {}

    def add(self, named_parameters: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Parameters listed first travel first, since the next forward pass is likely to need them first."""
        for name, parameter in named_parameters:
            self._entries.setdefault(parameter, _Entry(f"{self._prefix}/{name}", -len(self._entries)))

    def name_of(self, parameter: torch.Tensor) -> str:
        return self._entries[parameter].name

    def _tensor(self, parameter: torch.Tensor, values: torch.Tensor) -> Tensor:
        codec = "none"
        if parameter.dim() > 1 and not parameter.is_complex():
            codec = spec_for(self._codec, values.dtype, values.numel(), self.group.engine.config)
        shape = parameter.shape if parameter.numel() == values.numel() else (values.numel(),)
        return Tensor(self.name_of(parameter), dtype_name(values), tuple(shape), "mean", codec, self.group.ranks)

    def operation(self, parameter: torch.Tensor, values: torch.Tensor, memory: memoryview) -> Operation:
        """Averages a gradient in `memory`. `values` gives its dtype and length."""
        name, priority = self._entries[parameter]
        if name in self._step:
            self.end_step()
        operation = self._step[name] = Operation(
            self._tensor(parameter, values),
            memory,
            memory,
            priority=priority,
            step=self._kept_steps[name],
            checks_finite=self._codec.name != "none",
            timeout=self.group.timeout,
        )
        return operation

    def end_step(self) -> None:
        """Waits for the step's results. A loss scaler skips a step with any overflow, so codecs forget it too."""
        operations = list(self._step.values())
        self._step = {}
        self.group.engine.wait(operations)
        if operations:
            self.group.engine.stats.steps += 1
        if all(operation.finite for operation in operations):
            self._kept_steps.update(operation.tensor.name for operation in operations if operation.layout.lossy)

    def log_summary(self) -> None:
        if self.group.position == 0:
            logger.warning("%s: %s", self._prefix, self._summary())

    def _summary(self) -> str:
        config, spec = self.group.engine.config, self._codec.spec
        if spec == "none":
            return "gradients are exact; pass compression= or set PSRT_COMPRESSION to compress them"
        if not config.uses_servers:
            return f"gradients stay on this machine, so they are exact and {spec} is not applied"
        tensors = [self._tensor(parameter, parameter) for parameter in self._entries if parameter.requires_grad]
        layouts = [layout_of(tensor.dtype, tensor.shape, tensor.op, tensor.codec) for tensor in tensors]
        dense, sent = sum(layout.dense_bytes for layout in layouts), sum(layout.total_bytes for layout in layouts)
        return (
            f"compressing {sum(layout.lossy for layout in layouts)} of {len(layouts)} gradients with {spec}, "
            f"{dense / 1e6:.3g} MB to {sent / 1e6:.3g} MB a step; "
            f"1-D tensors and those under {config.min_compress_bytes} bytes stay exact"
        )
