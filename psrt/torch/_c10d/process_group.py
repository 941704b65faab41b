"""psrt as a torch.distributed backend. It is always exact: lossy codecs belong in the gradient hook."""

# torch's stubs overload each collective for callers; these are the forms in which torch itself calls them.
# mypy: disable-error-code="override, assignment"

import datetime
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from psrt.torch import _compat
from psrt.torch._c10d.collectives import Collective, Group
from psrt.torch._c10d.monitored_barrier import monitored_barrier
from psrt.torch._c10d.work import ReceiveFromAny, Work
from psrt.torch._patches import group_methods, reducer_work
from psrt.torch._runtime import call_order, sessions
from psrt.torch._runtime.buffers import on_host

BACKEND = "psrt"

_OPS = {
    "SUM": "sum", "AVG": "mean", "PRODUCT": "prod", "MIN": "min", "MAX": "max",
    "BAND": "band", "BOR": "bor", "BXOR": "bxor",
}  # fmt: skip

Tensors = Sequence[torch.Tensor]


def _reduction(options: Any, tensor: torch.Tensor) -> tuple[str, torch.Tensor]:
    """The operation, and what this rank brings to it. `options` is an options object, a ReduceOp, or None."""
    op = getattr(options, "reduceOp", options)
    name = "SUM" if op is None else getattr(op, "op", op).name
    if name == "PREMUL_SUM":
        factor = _compat.premul_factor(op)
        if not tensor.is_floating_point():
            raise TypeError(f"ReduceOp.PREMUL_SUM needs floating-point values, not {tensor.dtype}")
        factor = factor.to(tensor.device).reshape(()) if isinstance(factor, torch.Tensor) else factor
        return "sum", (tensor.detach() * factor).to(tensor.dtype)
    if name not in _OPS:
        raise NotImplementedError(f"the psrt backend has no ReduceOp.{name}")
    return _OPS[name], tensor


def _listed(tensors: torch.Tensor | Tensors) -> list[torch.Tensor]:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


class _Call:
    """One call of the backend. It takes its place in the group's order only once its arguments have proved sound."""

    __slots__ = ("_group", "cause")

    def __init__(self, group: "ProcessGroup") -> None:
        self._group = group
        self.cause: call_order.Cause | None = None

    def next_name(self) -> str:
        group = self._group
        name, self.cause = call_order.next_call(group.calls, group.group.ranks, group.session.next_number)
        return name


def _collective(event: str) -> Callable[[Callable[..., Work]], Callable[..., Work]]:
    """Gives a method its `_Call`, and an event in torch's profiler."""

    def decorate(method: Callable[..., Work]) -> Callable[..., Work]:
        @functools.wraps(method)
        def start(group: "ProcessGroup", *args: Any, **kwargs: Any) -> Work:
            call = _Call(group)
            if _compat.is_profiling():
                with torch.profiler.record_function(f"{BACKEND}:{event}") as recorded:
                    work = method(group, call, *args, **kwargs)
                    work.profiled = _compat.end_event_with(recorded, work.get_future())
            else:
                work = method(group, call, *args, **kwargs)
            work.cause = call.cause
            return work

        return start

    return decorate


class ProcessGroup(_compat.ProcessGroup):
    """Calls match by their order within the group, as in every torch backend."""

    def __init__(self, group_id: str, members: Sequence[int], timeout: float | None = None) -> None:
        reducer_work.make_native()
        group_methods.ask_psrt_groups()
        self.session = sessions.start()
        self.group = Group(self.session.engine, tuple(members), timeout)
        super().__init__(self.group.position, len(members))  # type: ignore[call-arg]
        self._name, self._description = group_id, ""
        # torch reuses a group's name once it is destroyed, perhaps for other ranks.
        self.sequence = f"group {group_id} of {self.group.tag}" if self.group.ranks else f"group {group_id}"
        self.calls = f"{self.sequence} call"

    def getBackendName(self) -> str:
        return BACKEND

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        self.group.timeout = timeout.total_seconds()

    def _start(self, collectives: Sequence[Collective], outputs: Tensors) -> Work:
        return Work(self.group.start(collectives, list(outputs)))

    @_collective("all_reduce")
    def allreduce(self, call: _Call, tensors: Any, opts: Any = None, op: Any = None) -> Work:
        collectives, tensors = [], _listed(tensors)
        for tensor in tensors:
            reduction, own = _reduction(op or opts, tensor)
            if tensor.layout == torch.strided:
                collectives.append(self.group.reduce(call.next_name(), own, tensor, reduction))
            elif reduction in ("sum", "mean"):
                total, ranks = self.group.sum_sparse(call.next_name(), own)
                with torch.no_grad():
                    tensor.copy_(total / ranks if reduction == "mean" else total)
            else:
                raise NotImplementedError(f"the psrt backend cannot take the {reduction} of sparse tensors")
        return self._start(collectives, tensors)

    allreduce_coalesced = allreduce

    @_collective("reduce")
    def reduce(self, call: _Call, tensors: Any, opts: Any) -> Work:
        (tensor,) = _listed(tensors)
        reduction, own = _reduction(opts, tensor)
        out = tensor if opts.rootRank == self.rank() else None
        label = f"to rank {self.group.members[opts.rootRank]}"
        return self._start([self.group.reduce(call.next_name(), own, out, reduction, label=label)], [tensor])

    @_collective("broadcast")
    def broadcast(self, call: _Call, tensors: Any, opts: Any = 0) -> Work:
        root = self.group.members[getattr(opts, "rootRank", opts)]
        collectives = [
            self.group.broadcast(call.next_name(), tensor, root, any_shape=True) for tensor in _listed(tensors)
        ]
        return self._start(collectives, _listed(tensors))

    @_collective("all_gather")
    def allgather(self, call: _Call, outputs: Any, tensors: Any, opts: Any = None) -> Work:
        (tensor,) = _listed(tensors)
        outputs = outputs if isinstance(outputs[0], torch.Tensor) else outputs[0]
        lengths = [out.numel() for out in outputs]
        if len(outputs) != self.size() or lengths[self.rank()] != tensor.numel():
            raise ValueError(f"all_gather needs {self.size()} outputs, this rank's of the input's size")
        return self._start([self.group.gather(call.next_name(), tensor, outputs, lengths)], outputs)

    @_collective("all_gather")
    def allgather_coalesced(self, call: _Call, outputs: Any, tensors: Tensors, opts: Any = None) -> Work:
        collectives = [
            self.group.gather(call.next_name(), tensor, [of_rank[index] for of_rank in outputs])
            for index, tensor in enumerate(tensors)
        ]
        return self._start(collectives, [out for of_rank in outputs for out in of_rank])

    @_collective("all_gather")
    def all_gather_single_coalesced(self, call: _Call, outputs: Tensors, tensors: Tensors, opts: Any = None) -> Work:
        collectives = []
        for out, tensor in zip(outputs, tensors, strict=True):
            parts = self._parts_of(out, tensor, "all_gather_into_tensor")
            collectives.append(self.group.gather(call.next_name(), tensor, parts))
        return self._start(collectives, outputs)

    def all_gather_single(self, out: torch.Tensor, tensor: torch.Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([out], [tensor])

    @_collective("gather")
    def gather(self, call: _Call, outputs: Any, tensors: Tensors, opts: Any) -> Work:
        wanted = outputs[0] if opts.rootRank == self.rank() else None
        return self._start([self.group.gather(call.next_name(), tensors[0], wanted)], wanted or [])

    def gather_single(self, out: torch.Tensor, tensor: torch.Tensor, opts: Any) -> Work:
        is_root = opts.rootRank == self.rank()
        return self.gather([self._parts_of(out, tensor, "gather_single")] if is_root else [], [tensor], opts)

    @_collective("reduce_scatter")
    def reduce_scatter(self, call: _Call, outputs: Tensors, inputs: Any, opts: Any = None) -> Work:
        parts = [on_host(part).view(-1) for part in inputs[0]]
        start = sum(map(len, parts[: self.rank()]))
        if len(parts) != self.size() or len(parts[self.rank()]) != outputs[0].numel():
            raise ValueError(f"reduce_scatter needs {self.size()} inputs, this rank's of the output's size")
        rows = slice(start, start + outputs[0].numel())
        return self._start([self._reduce_scatter(call, outputs[0], torch.cat(parts), rows, opts)], outputs)

    @_collective("reduce_scatter")
    def reduce_scatter_single_coalesced(self, call: _Call, outputs: Tensors, wholes: Tensors, opts: Any = None) -> Work:
        collectives = []
        for out, whole in zip(outputs, wholes, strict=True):
            self._check_whole(whole, out, "reduce_scatter_tensor")
            rows = slice(self.rank() * out.numel(), (self.rank() + 1) * out.numel())
            collectives.append(self._reduce_scatter(call, out, on_host(whole).view(-1), rows, opts))
        return self._start(collectives, outputs)

    def reduce_scatter_single(self, out: torch.Tensor, tensor: torch.Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([out], [tensor], opts)

    def _reduce_scatter(self, call: _Call, out: torch.Tensor, flat: torch.Tensor, rows: slice, opts: Any) -> Collective:
        reduction, own = _reduction(opts, flat)
        return self.group.reduce(call.next_name(), own, out, reduction, label="scattered", rows=rows)

    def _check_whole(self, whole: torch.Tensor, part: torch.Tensor, call: str) -> None:
        if whole.numel() != self.size() * part.numel() or whole.dtype != part.dtype:
            raise ValueError(
                f"{call} among {self.size()} ranks needs one dtype and {self.size() * part.numel()} elements "
                f"in the whole, not {whole.numel()} of {whole.dtype} against {part.dtype}"
            )

    def _parts_of(self, whole: torch.Tensor, part: torch.Tensor, call: str) -> Tensors:
        self._check_whole(whole, part, call)
        return whole.detach().view(self.size(), part.numel()).unbind()

    def _exchange(self, call: _Call, sent: dict[int, torch.Tensor], received: dict[int, torch.Tensor]) -> Work:
        """Each dictionary maps a position in the group to what goes there or comes from there."""
        name, own, members = call.next_name(), self.group.engine.rank, self.group.members
        if self.rank() in sent:
            kept = received[self.rank()].detach()
            kept.copy_(sent[self.rank()].detach().reshape(kept.shape))
        collectives = [
            self.group.transfer(name, part, own, members[to]) for to, part in sent.items() if to != self.rank()
        ]
        collectives += [
            self.group.transfer(name, part, members[by], own) for by, part in received.items() if by != self.rank()
        ]
        return self._start(collectives, list(received.values()))

    @_collective("scatter")
    def scatter(self, call: _Call, outputs: Tensors, inputs: Any, opts: Any) -> Work:
        sent = dict(enumerate(inputs[0])) if opts.rootRank == self.rank() else {}
        return self._exchange(call, sent, {opts.rootRank: outputs[0]})

    @_collective("all_to_all")
    def alltoall(self, call: _Call, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        if not len(outputs) == len(inputs) == self.size():
            raise ValueError(f"all_to_all needs {self.size()} inputs and as many outputs")
        return self._exchange(call, dict(enumerate(inputs)), dict(enumerate(outputs)))

    def all_to_all_single(
        self, out: torch.Tensor, tensor: torch.Tensor, out_sizes: list[int], sizes: list[int], opts: Any = None
    ) -> Work:
        def parts(whole: torch.Tensor, rows: list[int]) -> Tensors:
            if not rows and len(whole) % self.size():
                raise ValueError(f"all_to_all_single cannot divide {len(whole)} rows among {self.size()} ranks")
            return whole.detach().split(rows or [len(whole) // self.size()] * self.size())

        exchange = self.alltoall(parts(out, out_sizes), parts(tensor, sizes))
        exchange.wait()
        work = self._start([], [out])
        work.cause = exchange.cause
        return work

    @_collective("send")
    def send(self, call: _Call, tensors: Tensors, destination: int, tag: int = 0) -> Work:
        engine, channel, receiver = self.group.engine, self._channel(tag), self._other(destination)
        work = self._start([self.group.transfer(channel, tensors[0], engine.rank, receiver)], tensors)
        engine.sends.count_send(channel, receiver)
        return work

    @_collective("recv")
    def recv(self, call: _Call, tensors: Tensors, source: int, tag: int = 0) -> Work:
        engine, channel, sender = self.group.engine, self._channel(tag), self._other(source)
        collective = self.group.transfer(channel, tensors[0], sender, engine.rank)
        engine.sends.count_receive(channel, sender)
        return Work(self.group.start([collective], list(tensors)), source)

    @_collective("recvAnySource")
    def recv_anysource(self, call: _Call, tensors: Tensors, tag: int) -> Work:
        return ReceiveFromAny(self.group, self._channel(tag), tensors[0])

    def _channel(self, tag: int) -> str:
        return f"{self.sequence} tag {tag}"

    def _other(self, position: int) -> int:
        if position == self.rank():
            raise ValueError("a rank cannot send to itself or receive from itself")
        return self.group.members[position]

    @_collective("barrier")
    def barrier(self, call: _Call, opts: Any = None) -> Work:
        nothing = torch.empty(0, device="cpu")
        return self._start([self.group.reduce(call.next_name(), nothing, None, "sum", label="a barrier")], [])

    def monitored_barrier(self, timeout: datetime.timedelta, wait_all_ranks: bool = False) -> None:
        if self.size() > 1:
            sequence = f"{self.sequence} monitored barrier"
            name = f"{sequence} #{self.session.next_number(sequence)}"
            monitored_barrier(self.group, name, timeout.total_seconds(), wait_all_ranks)
