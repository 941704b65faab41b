"""psrt as a torch.distributed backend. It is always exact: lossy codecs belong in the gradient hook."""

# torch's stubs overload each collective for callers; these are the forms in which torch itself calls them.
# mypy: disable-error-code="override, assignment"

import datetime
from collections.abc import Sequence
from typing import Any

import torch

from psrt.torch import _compat
from psrt.torch._c10d.collectives import Group, Plan
from psrt.torch._c10d.handle import Handle
from psrt.torch._runtime import sessions
from psrt.torch._runtime.buffers import on_host

BACKEND = "psrt"

_OPS = {
    "SUM": "sum", "AVG": "mean", "PRODUCT": "prod", "MIN": "min", "MAX": "max",
    "BAND": "band", "BOR": "bor", "BXOR": "bxor",
}  # fmt: skip

Tensors = Sequence[torch.Tensor]


def _op_of(options: Any) -> str:
    """`options` is an options object, a ReduceOp, or None."""
    op = getattr(options, "reduceOp", options)
    name = "SUM" if op is None else getattr(op, "op", op).name
    if name not in _OPS:
        raise NotImplementedError(f"the psrt backend has no ReduceOp.{name}")
    return _OPS[name]


def _listed(tensors: torch.Tensor | Tensors) -> list[torch.Tensor]:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


class Work(_compat.Work):
    def __init__(self, handle: Handle[list[torch.Tensor]], source: int = -1) -> None:
        super().__init__()
        self._handle, self.source = handle, source

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        self._handle.wait(timeout.total_seconds() if timeout else None)  # zero means no limit
        return True

    def is_completed(self) -> bool:
        return self._handle.done()

    def is_success(self) -> bool:
        return self._handle.done() and self.exception() is None

    def exception(self) -> Any:
        return next((operation.error for operation in self._handle.operations if operation.error), None)

    def result(self) -> list[torch.Tensor]:
        return self._handle.wait()

    def get_future(self) -> "torch.futures.Future[Any]":
        return self._handle.future()


class ProcessGroup(_compat.ProcessGroup):
    """Calls match by their order within the group, as in every torch backend."""

    def __init__(self, group_id: str, members: Sequence[int], timeout: float | None = None) -> None:
        self.session = sessions.start()
        self.group = Group(self.session.engine, tuple(members), timeout)
        super().__init__(self.group.position, len(members))  # type: ignore[call-arg]
        self._name, self._description = group_id, ""
        # torch reuses a group's name once it is destroyed, perhaps for other ranks.
        self.sequence = f"group {group_id} of {self.group.tag}" if self.group.ranks else f"group {group_id}"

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

    def _next(self) -> str:
        return self.session.next_name(f"{self.sequence} call")

    def _start(self, plans: Sequence[Plan], outputs: Tensors) -> Work:
        return Work(self.group.start(plans, list(outputs)))

    def allreduce(self, tensors: Any, opts: Any = None, op: Any = None) -> Work:
        reduction, plans = _op_of(op or opts), []
        for tensor in _listed(tensors):
            if tensor.layout == torch.strided:
                plans.append(self.group.reduce(self._next(), tensor, tensor, reduction))
            elif reduction in ("sum", "mean"):
                total = self.group.sum_sparse(self._next(), tensor)
                with torch.no_grad():
                    tensor.copy_(total / self.size() if reduction == "mean" else total)
            else:
                raise NotImplementedError(f"the psrt backend cannot take the {reduction} of sparse tensors")
        return self._start(plans, _listed(tensors))

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Any, opts: Any) -> Work:
        (tensor,) = _listed(tensors)
        out = tensor if opts.rootRank == self.rank() else None
        label = f"to rank {self.group.members[opts.rootRank]}"
        return self._start([self.group.reduce(self._next(), tensor, out, _op_of(opts), label=label)], [tensor])

    def broadcast(self, tensors: Any, opts: Any = 0) -> Work:
        root = self.group.members[getattr(opts, "rootRank", opts)]
        plans = [self.group.broadcast(self._next(), tensor, root, any_shape=True) for tensor in _listed(tensors)]
        return self._start(plans, _listed(tensors))

    def allgather(self, outputs: Any, tensors: Any, opts: Any = None) -> Work:
        (tensor,) = _listed(tensors)
        outputs = outputs if isinstance(outputs[0], torch.Tensor) else outputs[0]
        lengths = [out.numel() for out in outputs]
        if len(outputs) != self.size() or lengths[self.rank()] != tensor.numel():
            raise ValueError(f"all_gather needs {self.size()} outputs, this rank's of the input's size")
        return self._start([self.group.gather(self._next(), tensor, outputs, lengths)], outputs)

    def allgather_coalesced(self, outputs: Any, tensors: Tensors, opts: Any = None) -> Work:
        plans = [
            self.group.gather(self._next(), tensor, [of_rank[index] for of_rank in outputs])
            for index, tensor in enumerate(tensors)
        ]
        return self._start(plans, [out for of_rank in outputs for out in of_rank])

    def all_gather_single_coalesced(self, outputs: Tensors, tensors: Tensors, opts: Any = None) -> Work:
        plans = []
        for out, tensor in zip(outputs, tensors, strict=True):
            self._check_whole(out, tensor, "all_gather_into_tensor")
            parts = out.detach().view(self.size(), tensor.numel()).unbind()
            plans.append(self.group.gather(self._next(), tensor, parts))
        return self._start(plans, outputs)

    def all_gather_single(self, out: torch.Tensor, tensor: torch.Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([out], [tensor])

    def gather(self, outputs: Any, tensors: Tensors, opts: Any) -> Work:
        wanted = outputs[0] if opts.rootRank == self.rank() else None
        return self._start([self.group.gather(self._next(), tensors[0], wanted)], wanted or [])

    def reduce_scatter(self, outputs: Tensors, inputs: Any, opts: Any = None) -> Work:
        parts = [on_host(part).view(-1) for part in inputs[0]]
        start = sum(map(len, parts[: self.rank()]))
        if len(parts) != self.size() or len(parts[self.rank()]) != outputs[0].numel():
            raise ValueError(f"reduce_scatter needs {self.size()} inputs, this rank's of the output's size")
        rows = slice(start, start + outputs[0].numel())
        return self._start([self._reduce_scatter(outputs[0], torch.cat(parts), rows, opts)], outputs)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, tensors: Tensors, opts: Any = None) -> Work:
        plans = []
        for out, tensor in zip(outputs, tensors, strict=True):
            self._check_whole(tensor, out, "reduce_scatter_tensor")
            rows = slice(self.rank() * out.numel(), (self.rank() + 1) * out.numel())
            plans.append(self._reduce_scatter(out, on_host(tensor).view(-1), rows, opts))
        return self._start(plans, outputs)

    def reduce_scatter_single(self, out: torch.Tensor, tensor: torch.Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([out], [tensor], opts)

    def _reduce_scatter(self, out: torch.Tensor, flat: torch.Tensor, rows: slice, opts: Any) -> Plan:
        return self.group.reduce(self._next(), flat, out, _op_of(opts), label="scattered", rows=rows)

    def _check_whole(self, whole: torch.Tensor, part: torch.Tensor, call: str) -> None:
        if whole.numel() != self.size() * part.numel() or whole.dtype != part.dtype:
            raise ValueError(
                f"{call} among {self.size()} ranks needs one dtype and {self.size() * part.numel()} elements "
                f"in the whole, not {whole.numel()} of {whole.dtype} against {part.dtype}"
            )

    def _exchange(self, sent: dict[int, torch.Tensor], received: dict[int, torch.Tensor]) -> Work:
        """Each dictionary maps a position in the group to what goes there or comes from there."""
        name, own, members = f"{self.sequence} exchange", self.group.engine.rank, self.group.members
        if self.rank() in sent:
            kept = received[self.rank()].detach()
            kept.copy_(sent[self.rank()].detach().reshape(kept.shape))
        plans = [self.group.transfer(name, part, own, members[to]) for to, part in sent.items() if to != self.rank()]
        plans += [
            self.group.transfer(name, part, members[by], own) for by, part in received.items() if by != self.rank()
        ]
        return self._start(plans, list(received.values()))

    def scatter(self, outputs: Tensors, inputs: Any, opts: Any) -> Work:
        sent = dict(enumerate(inputs[0])) if opts.rootRank == self.rank() else {}
        return self._exchange(sent, {opts.rootRank: outputs[0]})

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        if not len(outputs) == len(inputs) == self.size():
            raise ValueError(f"all_to_all needs {self.size()} inputs and as many outputs")
        return self._exchange(dict(enumerate(inputs)), dict(enumerate(outputs)))

    def all_to_all_single(
        self, out: torch.Tensor, tensor: torch.Tensor, out_sizes: list[int], sizes: list[int], opts: Any = None
    ) -> Work:
        def parts(whole: torch.Tensor, rows: list[int]) -> Tensors:
            if not rows and len(whole) % self.size():
                raise ValueError(f"all_to_all_single cannot divide {len(whole)} rows among {self.size()} ranks")
            return whole.detach().split(rows or [len(whole) // self.size()] * self.size())

        self.alltoall(parts(out, out_sizes), parts(tensor, sizes)).wait()
        return self._start([], [out])

    def send(self, tensors: Tensors, destination: int, tag: int = 0) -> Work:
        ends = self.group.engine.rank, self._other(destination)
        return self._start([self.group.transfer(f"{self.sequence} tag {tag}", tensors[0], *ends)], tensors)

    def recv(self, tensors: Tensors, source: int, tag: int = 0) -> Work:
        ends = self._other(source), self.group.engine.rank
        plan = self.group.transfer(f"{self.sequence} tag {tag}", tensors[0], *ends)
        return Work(self.group.start([plan], list(tensors)), source)

    def _other(self, position: int) -> int:
        if position == self.rank():
            raise ValueError("a rank cannot send to itself or receive from itself")
        return self.group.members[position]

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        raise NotImplementedError("the psrt backend has no recv from any source: pass src")

    def barrier(self, opts: Any = None) -> Work:
        nothing = torch.empty(0, device="cpu")
        return self._start([self.group.reduce(self._next(), nothing, None, "sum", label="a barrier")], [])
