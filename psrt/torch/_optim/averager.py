"""Averages an optimizer's gradients during backward.

A gradient leaves as soon as it is ready. When backward ends, the ranks compare what each parameter went through,
and settle what that early start could not know: gradients that some ranks lack, or that grew after they left.
"""

import enum
import functools
import itertools
import threading
from collections.abc import Callable, Iterable

import torch

from psrt.torch._c10d.handle import Handle
from psrt.torch._gradients.gradients import Gradients, owner_of
from psrt.torch._optim.backward_end import BackwardEnd

_FIRST_PRIORITY = 1 << 40

Means = dict[torch.Tensor, Handle[torch.Tensor]]


class _Use(enum.IntEnum):
    """The highest over all ranks decides."""

    NONE = 0
    DENSE = 1
    GREW = 2
    SPARSE = 3


class Averager:
    _serial = itertools.count()

    def __init__(self, gradients: Gradients, passes_per_step: int) -> None:
        self.gradients, self.passes_per_step = gradients, passes_per_step
        self.order = next(self._serial)
        self.before_accumulating: Callable[[], None] | None = None
        self.before_sending: Callable[[], None] = lambda: None
        self.on_sent: Callable[[Means], None] = self.store
        self.exchanged = False
        self._passes = 0
        self._uses: dict[torch.Tensor, _Use] = {}
        self._means: Means = {}
        self._grows_late: set[torch.Tensor] = set()
        self._consensus: Handle[torch.Tensor] | None = None

    def watch(self, named_parameters: Iterable[tuple[str, torch.Tensor]]) -> None:
        """A DDP wrapper keeps its parameters. An earlier optimizer gives them up."""
        named = [(n, p) for n, p in named_parameters if p.is_floating_point() or p.is_complex()]
        self.gradients.add(named)
        for _, parameter in named:
            if getattr(owner_of(parameter), "kind", None) != "model":
                self.gradients.claim([parameter])
            frozen = not parameter.requires_grad  # for now: only a tensor that requires a gradient takes a hook
            parameter.requires_grad_(True).register_post_accumulate_grad_hook(self._on_gradient)
            if before := self.before_accumulating:
                parameter.register_hook(lambda _, before=before: before())
            parameter.requires_grad_(not frozen)

    def _owns(self, parameter: torch.Tensor) -> bool:
        return owner_of(parameter) is self.gradients

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        if not self._owns(parameter):
            return
        with _lock:
            _in_backward.add(self)
            _backward_end.request()
            if parameter in self._means:
                self._uses[parameter] = _Use.GREW
                self._grows_late.add(parameter)
            elif parameter.grad is not None:
                self._uses[parameter] = _Use.SPARSE if parameter.grad.is_sparse else _Use.DENSE
                last_pass = self._passes + 1 >= self.passes_per_step
                if last_pass and not parameter.grad.is_sparse and parameter not in self._grows_late:
                    self._send(parameter)

    def _send(self, parameter: torch.Tensor) -> None:
        self.before_sending()
        # A copy, since autograd may yet add to the gradient.
        if parameter.grad is None:
            mean = torch.zeros_like(parameter, memory_format=torch.contiguous_format)
        else:
            mean = parameter.grad.detach().to_dense().clone(memory_format=torch.contiguous_format)
        self._means[parameter] = self.gradients.group.start([self.gradients.average(parameter, mean)], mean)

    @property
    def has_passes(self) -> bool:
        """Whether gradients have added up locally and not yet travelled."""
        return self._passes > 0

    def count_pass(self) -> bool:
        """Whether the gradients are due."""
        self._passes += 1
        return self._passes >= self.passes_per_step

    def begin_exchange(self) -> None:
        uses = torch.tensor(
            [self._uses.get(p, _Use.NONE) for p in self.gradients.names], dtype=torch.uint8, device="cpu"
        )
        group, name = self.gradients.group, f"{self.gradients.prefix}/(parameters in use)"
        self._consensus = group.start([group.reduce(name, uses, uses, "max", priority=_FIRST_PRIORITY)], uses)

    def finish_sending(self) -> Means:
        assert self._consensus is not None
        for parameter, use in zip(self.gradients.names, self._consensus.wait().tolist(), strict=True):
            if use == _Use.SPARSE:
                gradient = parameter.grad if parameter.grad is not None else _no_rows(parameter)
                mean = self.gradients.average_sparse(parameter, gradient)
                self._means[parameter] = self.gradients.group.start([], mean)
            elif use and parameter not in self._means:
                self._send(parameter)
            if use == _Use.GREW:
                self._grows_late.add(parameter)
                self._send(parameter)
        means, self._means, self._uses = self._means, {}, {}
        self._passes, self.exchanged = 0, True
        return means

    def store(self, means: Means) -> None:
        """Waits for the means, and makes them the parameters' gradients."""
        self.gradients.end_step()
        for parameter, handle in means.items():
            mean = handle.wait()
            if parameter.grad is None or mean.is_sparse:
                parameter.grad = in_layout_of(parameter, mean)
            else:
                parameter.grad.detach().copy_(mean)

    def synchronize(self) -> None:
        """Exchanges what backward has not: too few passes, or gradients that were set by hand."""
        owned = list(filter(self._owns, self.gradients.names))
        if not owned or (self.exchanged and not self.has_passes):
            return
        for parameter in owned:
            if parameter.grad is not None:
                self._uses.setdefault(parameter, _Use.SPARSE if parameter.grad.is_sparse else _Use.DENSE)
        self.begin_exchange()
        self.on_sent(self.finish_sending())

    def forget_passes(self) -> None:
        self._passes, self.exchanged = 0, False
        self._uses = dict.fromkeys(self._means, _Use.GREW)


def in_layout_of(parameter: torch.Tensor, mean: torch.Tensor) -> torch.Tensor:
    """Fused optimizers need a gradient to have its parameter's strides."""
    return mean if mean.is_sparse or parameter.is_contiguous() else torch.empty_like(parameter).copy_(mean)


def _no_rows(parameter: torch.Tensor) -> torch.Tensor:
    indices = torch.empty((1, 0), dtype=torch.int64, device=parameter.device)
    values = parameter.new_empty((0, *parameter.shape[1:]))
    return torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=True)


def _on_backward_end() -> None:
    # In one order on every rank, and each stage for all, so that no optimizer waits on what another holds back.
    due = [averager for averager in sorted(_in_backward, key=lambda a: a.order) if averager.count_pass()]
    _in_backward.clear()
    for averager in due:
        averager.begin_exchange()
    for finish in [functools.partial(averager.on_sent, averager.finish_sending()) for averager in due]:
        finish()


_lock = threading.RLock()  # each device runs backward on a thread of its own
_in_backward: set[Averager] = set()
_backward_end = BackwardEnd(_on_backward_end)
