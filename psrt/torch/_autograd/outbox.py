"""Sends parameters' gradients in batches, as DDP does in its buckets."""

import operator
from collections.abc import Iterable, Mapping

import torch

from psrt.cuda.machine import Machine
from psrt.torch import _compat
from psrt.torch._c10d.collectives import Collective
from psrt.torch._c10d.handle import Handle
from psrt.torch._lockstep.batches import batch_bytes
from psrt.torch._lockstep.exchange import Lockstep

Values = dict[torch.Tensor, torch.Tensor]  # by parameter
Means = dict[torch.Tensor, Handle[Values]]  # a batch's parameters share a handle

_LEAST_BYTES = 16 << 10
_shape_of = operator.attrgetter("shape")


def _own_gradient(parameter: torch.Tensor) -> torch.Tensor:
    if (gradient := parameter.grad) is None:
        return torch.zeros_like(_compat.local_part(parameter))
    return gradient.to_dense() if gradient.is_sparse else _compat.local_part(gradient)


def arrived(means: Means) -> Values:
    """Waits for them, in an order that follows from the order of sending."""
    of_batches, merged = {handle: handle.wait() for handle in dict.fromkeys(means.values())}, Values()
    if sum(map(len, of_batches.values())) > len(means):  # some were sent again, or are not asked for
        return {parameter: of_batches[handle][parameter] for parameter, handle in means.items()}
    for values in of_batches.values():
        merged |= values
    return merged


class Outbox:
    def __init__(self, lockstep: Lockstep) -> None:
        self._lockstep = lockstep
        self.is_eager = False  # each gradient leaves alone, and at once
        self.sent: Means = {}
        self._ready: dict[int, torch.Tensor] = {}  # by id
        self._ready_bytes = self._full_bytes = 0
        self.streams: set[torch.cuda.Stream] = set()  # on which gradients have been written

    def add(self, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        self._ready[id(parameter)] = parameter
        self._ready_bytes += _compat.local_part(gradient).nbytes

    @property
    def is_full(self) -> bool:
        if not self._full_bytes:
            trained = (p for p in self._lockstep.table.names if p.requires_grad and not torch.nn.parameter.is_lazy(p))
            self._full_bytes = batch_bytes(sum(_compat.local_part(p).nbytes for p in trained), _LEAST_BYTES)
        return bool(self._ready) and (self.is_eager or self._ready_bytes >= self._full_bytes)

    def take_ready(self) -> list[torch.Tensor]:
        ready, self._ready, self._ready_bytes = list(self._ready.values()), {}, 0
        return ready

    def follow_streams(self) -> None:
        for stream in self.streams:
            if (current := torch.cuda.current_stream(stream.device)) != stream:
                current.wait_stream(stream)

    @torch.no_grad()
    def send(self, parameters: Iterable[torch.Tensor], machine: Machine | None = None) -> None:
        """Copies of their gradients, since autograd may yet add to those. With a `machine`, this is a collective."""
        self._lockstep.begin_step()
        self.follow_streams()
        alike: dict[tuple[torch.dtype, torch.device], Values] = {}
        for parameter in parameters:
            own = _own_gradient(parameter)
            alike.setdefault((own.dtype, own.device), {})[parameter] = own
        for batch in alike.values():
            self._send_batch(batch, machine)

    def _send_batch(self, own: Mapping[torch.Tensor, torch.Tensor], machine: Machine | None) -> None:
        lockstep, left_out, collectives = self._lockstep, self._lockstep.left_out, []
        buffer, views = _compat.end_to_end(list(own.values()))
        means = dict(zip(own, views, strict=True))
        if left_out and left_out.own:
            for parameter, mean in means.items():
                left_out.take_out(parameter, mean)
        if left_out:
            left_out.pruning.note(means.items())
        if lockstep.table.choice.compressor:
            collectives += [lockstep.through_compressor(*pair) for pair in means.items()]
        else:
            departure = lockstep.batch(list(own), buffer, lambda: views, machine, map(_shape_of, views))
            collectives.append(Collective([departure.request], departure.route.deliver or (lambda: None)))
            collectives.append(Collective([], departure.read_means))
        if left_out:
            collectives.append(Collective([], lambda: left_out.put_all_back(means)))
        self.sent.update(dict.fromkeys(own, lockstep.group.start(collectives, means, lockstep.submit)))

    def send_in_batches(self, parameters: Iterable[torch.Tensor], machine: Machine | None = None) -> None:
        """They depend on the parameters alone, so ranks that pass the same ones make the same batches."""
        for parameter in parameters:
            self.add(parameter, parameter)
            if self.is_full:
                self.send(self.take_ready(), machine)
        if rest := self.take_ready():
            self.send(rest, machine)
