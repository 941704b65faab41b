"""One model's gradients: their names, codecs and priorities, and which steps were kept."""

import weakref
from collections.abc import Iterable

import torch

from psrt.compression.layout import layout_of
from psrt.log import logger
from psrt.net.messages import Tensor
from psrt.torch import _session
from psrt.torch._buffers import bytes_of, dtype_name, on_host, write_back
from psrt.torch._codec_choice import Choice
from psrt.torch._collectives import Group, Plan
from psrt.worker.operation import Operation

# By parameter id: who averages its gradient. Two that did so at once would read each other's half-written results.
_owners: "weakref.WeakValueDictionary[int, Gradients]" = weakref.WeakValueDictionary()


def owner_of(parameter: torch.Tensor) -> "Gradients | None":
    return _owners.get(id(parameter))


class Gradients:
    def __init__(self, group: Group, kind: str, choice: Choice) -> None:
        """`kind` is "model" or "optimizer". Each is numbered in the order of construction."""
        session = _session.current()
        self.group, self.kind, self.choice = group, kind, choice
        self.prefix = f"{kind} {session.next_number(f'{group.ranks} {kind}')}"
        if group.ranks:
            self.prefix += f" of {group.tag}"
        self.names: dict[torch.Tensor, str] = {}
        self._kept_steps = session.kept_steps
        self._step: dict[torch.Tensor, Operation] = {}

    def add(self, named_parameters: Iterable[tuple[str, torch.Tensor]]) -> None:
        for name, parameter in named_parameters:
            self.names.setdefault(parameter, f"{self.prefix}/{name}")

    def claim(self, parameters: Iterable[torch.Tensor]) -> None:
        _owners.update((id(parameter), self) for parameter in parameters)

    def in_this_step(self, parameter: torch.Tensor) -> bool:
        return parameter in self._step

    def _tensor(self, parameter: torch.Tensor, values: torch.Tensor) -> Tensor:
        codec = "none"
        if parameter.dim() > 1 and not parameter.is_complex():
            codec = self.choice.spec_for(values.dtype, values.numel(), self.group.engine.config)
        return Tensor(self.names[parameter], dtype_name(values), tuple(values.shape), "mean", codec, self.group.ranks)

    def operation(self, parameter: torch.Tensor, values: torch.Tensor, memory: memoryview) -> Operation:
        """Averages a gradient in `memory`. `values` gives its dtype and its shape there."""
        tensor = self._tensor(parameter, values)
        operation = Operation(
            tensor,
            memory,
            memory,
            # What backward reaches last, the next forward pass needs first.
            priority=len(self._step),
            step=self._kept_steps[tensor.name],
            checks_finite=self.choice.codec.name != "none",
            timeout=self.group.timeout,
        )
        self._step[parameter] = operation
        return operation

    def average(self, parameter: torch.Tensor, gradient: torch.Tensor) -> Plan:
        """Overwrites `gradient`, passing it through the user's compressor if there is one."""
        compressor = self.choice.compressor
        values, context = compressor.compress(gradient) if compressor else (gradient, None)
        if values.is_floating_point() or values.is_complex():
            host = on_host(values)
            plan = Plan([self.operation(parameter, host, bytes_of(host))], lambda: write_back(host, values))
        else:
            plan = self.group.reduce(self.names[parameter], values, values, "mean")
            self._step[parameter] = plan.operations[0]

        def deliver() -> None:
            plan.deliver()
            if compressor:
                gradient.detach().copy_(compressor.decompress(values, context).view_as(gradient))

        return Plan(plan.operations, deliver)

    def average_sparse(self, parameter: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        """Blocks."""
        return self.group.sum_sparse(self.names[parameter], gradient) / len(self.group.members)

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
            logger.warning("%s: %s", self.prefix, self._summary())

    def _summary(self) -> str:
        config, spec, compressor = self.group.engine.config, self.choice.codec.spec, self.choice.compressor
        if compressor:
            return f"compressing every gradient with {getattr(compressor, '__name__', type(compressor).__name__)}"
        if spec == "none":
            return "gradients are exact; pass compression= or set PSRT_COMPRESSION to compress them"
        if not config.uses_servers:
            return f"gradients stay on this machine, so they are exact and {spec} is not applied"
        tensors = [self._tensor(parameter, parameter) for parameter in self.names if parameter.requires_grad]
        layouts = [layout_of(tensor.dtype, tensor.shape, tensor.op, tensor.codec) for tensor in tensors]
        dense, sent = sum(layout.dense_bytes for layout in layouts), sum(layout.total_bytes for layout in layouts)
        return (
            f"compressing {sum(layout.lossy for layout in layouts)} of {len(layouts)} gradients with {spec}, "
            f"{dense / 1e6:.3g} MB to {sent / 1e6:.3g} MB a step; "
            f"1-D tensors and those under {config.min_compress_bytes} bytes stay exact"
        )
