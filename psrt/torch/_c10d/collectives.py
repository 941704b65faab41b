"""Collectives on tensors, each as operations of the engine and a step that delivers the result."""

import array
import hashlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from psrt.protocol.messages import TensorSpec
from psrt.torch._c10d.handle import Handle, Submit
from psrt.torch._runtime import residents
from psrt.torch._runtime.buffers import bytes_of, check_dense, dtype_name, is_plain, on_host, write_back
from psrt.worker.engine import Engine
from psrt.worker.operation import Operation, Request

T = TypeVar("T")

_BEFORE_ALL_GRADIENTS = 1 << 40


def _floor_divided(sums: torch.Tensor, count: int) -> torch.Tensor:
    values = sums.numpy()  # torch cannot divide uint64
    values //= count
    return sums


class Collective(NamedTuple):
    operations: Sequence[Request]
    deliver: Callable[[], object]


class Group:
    """Some of the job's ranks, in the order in which gathers list them. A group of all follows the job's changes."""

    def __init__(self, engine: Engine, members: tuple[int, ...] | None, timeout: float | None = None) -> None:
        self.engine, self.timeout = engine, timeout
        self._subset = None if members is None or members == tuple(range(engine.size)) else members

    @classmethod
    def everyone(cls, engine: Engine) -> "Group":
        return cls(engine, None)

    @property
    def members(self) -> Sequence[int]:
        return self._subset or range(self.engine.size)

    @property
    def counted_ranks(self) -> tuple[int, ...]:
        """For a result that would be wrong without one of them. Ranks that are named cannot drop out unnoticed."""
        return tuple(sorted(self.members)) if self.engine.config.min_workers else self.ranks

    @property
    def position(self) -> int:
        return self.members.index(self.engine.rank)

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(sorted(self._subset)) if self._subset and len(self._subset) != self.engine.size else ()

    @property
    def tag(self) -> str:
        """Tells this subgroup's names from those of others."""
        return f"ranks {hashlib.blake2b(repr(self.ranks).encode(), digest_size=4).hexdigest()}"

    @property
    def series(self) -> str:
        """What its wrappers are numbered under, and what their names end with."""
        return f" of {self.tag}" if self.ranks else ""

    def start(self, collectives: Sequence[Collective], result: T, submit: Submit | None = None) -> Handle[T]:
        def finish() -> T:
            for collective in collectives:
                collective.deliver()
            return result

        operations = [operation for collective in collectives for operation in collective.operations]
        for operation in operations:
            operation.ticket.timeout = self.timeout or 0.0
        return Handle(self.engine, operations, finish, submit)

    def reduce(
        self,
        name: str,
        tensor: torch.Tensor,
        out: torch.Tensor | None,
        op: str,
        *,
        codec: str = "none",
        priority: int = 0,
        label: str = "",
        rows: slice | None = None,
        step: int | None = None,
    ) -> Collective:
        """`out` gets the result, or its `rows` of the first dimension. A rank that passes None gets nothing."""
        whole_sum = op in ("sum", "mean") and rows is None
        if whole_sum and out is not None and (resident := residents.resident(self.engine, tensor, out, {codec})):
            described = TensorSpec(name, dtype_name(tensor), tuple(tensor.shape), op, codec, self.ranks, label)
            return Collective(
                [Operation(described, None, None, resident=resident, priority=priority, step=step)], lambda: None
            )
        source = on_host(tensor)
        floors = op == "mean" and not (source.is_floating_point() or source.is_complex())
        if out is tensor and rows is None and not floors:  # the commonest call, whose latency counts
            described = TensorSpec(name, dtype_name(source), tuple(source.shape), op, codec, self.ranks, label)
            memory = bytes_of(source)
            operation = Operation(described, memory, memory, priority=priority, step=step)
            return Collective([operation], (lambda: None) if source is tensor else lambda: write_back(source, tensor))
        if floors:  # summed wide, so that the mean of small integers does not wrap
            op, label = "sum", f"{label} mean of {dtype_name(source)}".strip()
            source = source if source.dtype == torch.uint64 else source.to(torch.int64)
        whole = check_dense(out) if out is not None and rows is None and not floors else None
        direct = whole is not None and is_plain(whole)
        target = whole if direct or out is None else torch.empty_like(source)
        wants = None
        if rows is not None:
            row_bytes = source.nbytes // max(1, len(source))
            wants = rows.start * row_bytes, rows.stop * row_bytes
        operation = Operation(
            TensorSpec(
                name,
                dtype_name(source),
                tuple(source.shape),
                op,
                codec,
                self.counted_ranks if floors else self.ranks,
                label,
            ),
            bytes_of(source),
            None if target is None else bytes_of(target),
            priority=priority,
            step=step,
            wants=wants,
        )

        def deliver() -> None:
            if out is not None and target is not None and not direct:
                result = target if rows is None else target[rows]
                write_back(_floor_divided(result, len(self.members)) if floors else result, out)

        return Collective([operation], deliver)

    def vote(self, name: str, numbers: Sequence[int], op: str = "max", label: str = "") -> Handle[list[int]]:
        """For decisions that all ranks must make alike. It overtakes gradients."""
        return self.tally(name, array.array("q", numbers), op, label)

    def tally(self, name: str, tally: "array.array[Any]", op: str, label: str = "") -> Handle[list[Any]]:
        """A vote of 64-bit integers or of fp32, in place."""
        memory, dtype = memoryview(tally).cast("B"), "int64" if tally.typecode == "q" else "float32"
        described = TensorSpec(name, dtype, (len(tally),), op, "none", self.ranks, label)
        operation = Operation(described, memory, memory, priority=_BEFORE_ALL_GRADIENTS)
        operation.ticket.timeout = self.timeout or 0.0
        return Handle(self.engine, [operation], tally.tolist)

    def _copy(
        self,
        name: str,
        label: str,
        length: int,
        source: torch.Tensor | None,
        target: torch.Tensor | None,
        gives: tuple[int, int] | None = None,
        ranks: tuple[int, ...] | None = None,
        priority: int = 0,
        root: int = -1,
    ) -> Operation:
        tensor = TensorSpec(
            name, "bytes", (length,), "copy", "none", self.ranks if ranks is None else ranks, label, root
        )
        source_bytes, target_bytes = (None if values is None else bytes_of(values) for values in (source, target))
        return Operation(tensor, source_bytes, target_bytes, gives=gives, priority=priority)

    def broadcast(
        self, name: str, tensor: torch.Tensor, root: int, any_shape: bool = False, priority: int = 0
    ) -> Collective:
        """In place. `root` is a rank of the job."""
        host = on_host(tensor)
        shape = [host.numel()] if any_shape else list(host.shape)
        label = f"a copy from rank {root} of {dtype_name(host)} with shape {shape}"
        source, target = (host, None) if root == self.engine.rank else (None, host)
        operation = self._copy(name, label, host.nbytes, source, target, priority=priority, root=root)
        return Collective([operation], lambda: None if target is None else write_back(host, tensor))

    def gather(
        self,
        name: str,
        tensor: torch.Tensor,
        outputs: Sequence[torch.Tensor] | None,
        lengths: Sequence[int] | None = None,
        needs_all: bool = True,
    ) -> Collective:
        """Each member's elements, `lengths` of them, into its output. A rank that passes None gets nothing.

        Unless it `needs_all`, a rank that dies leaves zeros.
        """
        host = on_host(tensor)
        if lengths is None:
            lengths = [host.numel()] * len(self.members)
            label = f"a gather of {host.numel()} {dtype_name(host)} values from each rank"
        else:
            label = f"a gather of {sum(lengths)} {dtype_name(host)} values"
        if outputs is not None and [(out.numel(), out.dtype) for out in outputs] != [(n, host.dtype) for n in lengths]:
            raise ValueError(f"a gather needs one {host.dtype} output for each rank, of {list(lengths)} elements")
        offsets = [0, *itertools.accumulate(lengths)]
        start, end = offsets[self.position : self.position + 2]
        joined = torch.zeros(offsets[-1], dtype=host.dtype, device="cpu")
        joined[start:end] = host.view(-1)
        gives = start * host.element_size(), end * host.element_size()
        target, ranks = None if outputs is None else joined, self.counted_ranks if needs_all else None
        operation = self._copy(name, label, joined.nbytes, joined, target, gives, ranks)

        def deliver() -> None:
            for out, (first, last) in zip(outputs or (), itertools.pairwise(offsets), strict=False):
                write_back(joined[first:last], out)

        return Collective([operation], deliver)

    def transfer(self, name: str, tensor: torch.Tensor, sender: int, receiver: int) -> Collective:
        """From one rank of the job to another, both of which call this."""
        pair = Group(self.engine, (sender, receiver))
        return pair.broadcast(f"{name} from {sender} to {receiver}", tensor, sender, any_shape=True)

    def gather_uneven(self, name: str, tensor: torch.Tensor, needs_all: bool = True) -> tuple[torch.Tensor, list[int]]:
        """Blocks. Joins tensors whose first dimensions may differ, and gives those lengths too."""
        host = on_host(tensor)
        counts = torch.zeros(len(self.members), dtype=torch.int64, device="cpu")
        counts[self.position] = len(host)
        label = f"the row counts for a gather of {dtype_name(host)} rows with shape {list(host.shape[1:])}"
        self.start([self.reduce(f"{name} (sizes)", counts, counts, "sum", label=label)], None).wait()
        joined = host.new_empty((int(counts.sum()), *host.shape[1:]))
        outputs = joined.split(counts.tolist())
        self.start([self.gather(name, host, outputs, [out.numel() for out in outputs], needs_all)], None).wait()
        return joined.to(tensor.device), counts.tolist()

    def sum_sparse(self, name: str, tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
        """Blocks. Only the rows that a rank holds travel. Also says how many ranks the sum is of."""
        if tensor.layout != torch.sparse_coo:
            raise TypeError(f"psrt reduces sparse tensors in COO layout, not {tensor.layout}")
        tensor, ranks = tensor.detach().coalesce(), len(self.members)
        named = f"{name} (indices of {list(tensor.shape)})", f"{name} (values)"
        indices, index_counts = self.gather_uneven(named[0], tensor.indices().t(), needs_all=False)
        values, value_counts = self.gather_uneven(named[1], tensor.values(), needs_all=False)
        if self.engine.config.min_workers:
            survivors, ranks = self._survivors(name)
            indices = torch.cat(list(itertools.compress(indices.split(index_counts), survivors)))
            values = torch.cat(list(itertools.compress(values.split(value_counts), survivors)))
        return torch.sparse_coo_tensor(indices.t(), values, tensor.shape, check_invariants=True).coalesce(), ranks

    def _survivors(self, name: str) -> tuple[list[bool], int]:
        """Which members got this far, and how many a mean counts: those, and any that have called join()."""
        shares = torch.zeros(len(self.members), dtype=torch.float64, device="cpu")
        shares[self.position] = 1
        self.start([self.reduce(f"{name} (survivors)", shares, shares, "mean")], None).wait()
        return (shares > 0).tolist(), round(1 / float(shares[self.position]))
