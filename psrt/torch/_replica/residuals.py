"""Moving codec state between ranks and servers."""

import math
from collections.abc import Iterable, Mapping

import numpy as np
import torch

from psrt.compression.arrays import Floats, bytes_of
from psrt.compression.codec import MOMENTUM, RESIDUAL
from psrt.compression.layout import FETCH, STORE
from psrt.compression.spec import parse_spec
from psrt.compression.state import Snapshot
from psrt.protocol.messages import SERVER_RESIDUAL, TensorSpec
from psrt.torch._c10d.shares import neighbours_of, own_elements
from psrt.torch._replica.table import Table
from psrt.worker.operation import Operation


def on_servers(table: Table, tensor: TensorSpec) -> bool:
    """Whether the servers keep a residual for the tensor."""
    return parse_spec(tensor.codec).server_feedback and table.crosses_servers


def fetch(tensor: TensorSpec, step: int, ranks: tuple[int, ...], into: Floats) -> Operation:
    moved = tensor._replace(name=f"{tensor.name}{SERVER_RESIDUAL} for {list(ranks)}", op=FETCH, ranks=ranks)
    return Operation(moved, None, bytes_of(into), step=step)


def store(tensor: TensorSpec, step: int, rank: int, values: Floats, scale: float) -> Operation:
    moved = tensor._replace(name=f"{tensor.name}{SERVER_RESIDUAL} from {rank}", op=STORE, ranks=(rank,))
    return Operation(moved, bytes_of(values), None, step=step, scale=scale)


def run(table: Table, operations: Iterable[Operation]) -> None:
    engine, listed = table.engine, list(operations)
    engine.submit(listed)
    engine.wait(listed)


def _add_servers(snapshot: Snapshot, of_servers: Floats) -> None:
    """Every machine adds it, so the mean gains it once."""
    snapshot.put(RESIDUAL, of_servers + snapshot.arrays.get(RESIDUAL, np.float32(0)))


def spread_residuals(table: Table, growth: float) -> None:
    """Newcomers owe nothing, so the others' residuals must grow with the job for their mean to stay."""
    for name in table.names.values() if growth != 1 and table.has_residuals else ():
        if name in table.engine.states:
            residual = table.engine.states.settled(name, table.kept_steps[name]).arrays.get(RESIDUAL)
            if residual is not None:
                residual *= np.float32(growth)


def take_from_servers(table: Table) -> None:
    """Before a job in which they start afresh. It waits for no other rank."""
    engine = table.engine
    for tensor in map(table.tensor, table.names):
        if (step := table.kept_steps[tensor.name]) and on_servers(table, tensor):
            of_servers = np.empty(math.prod(tensor.shape), np.float32)
            run(table, [fetch(tensor, step, (engine.rank,), of_servers)])
            _add_servers(engine.states.settled(tensor.name, step), of_servers)


def hand_over(table: Table, changed: Mapping[torch.Tensor, TensorSpec]) -> None:
    """Makes what each old codec left, on workers and servers, the state that the new one starts from."""
    engine, neighbours = table.engine, neighbours_of(table.group, table.engine.rank)
    operations, fetched = [], []
    for parameter, old in changed.items():
        step, length = table.kept_steps[old.name], math.prod(old.shape)
        if not step or not parse_spec(old.codec).stateful:
            continue
        snapshot, codec = engine.states.settled(old.name, step), parse_spec(old.codec)
        arrays = snapshot.arrays
        if codec.per_rank != parse_spec(table.tensor(parameter).codec).per_rank and len(neighbours) > 1:
            share = own_elements(table.group, old, engine.rank)
            for slot in (slot for slot in (RESIDUAL, MOMENTUM) if slot in arrays):
                arrays[slot][: share.start] = arrays[slot][share.stop :] = 0
                joined = TensorSpec(
                    f"{old.name} ({slot})", "float32", (length,), "mean" if codec.per_rank else "sum", ranks=neighbours
                )
                operations.append(Operation(joined, bytes_of(arrays[slot]), bytes_of(arrays[slot])))
        if on_servers(table, old):
            fetched.append((snapshot, np.empty(length, np.float32)))
            operations.append(fetch(old, step, old.ranks, fetched[-1][1]))
    run(table, operations)
    for snapshot, of_servers in fetched:
        _add_servers(snapshot, of_servers)
