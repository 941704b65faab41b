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
from psrt.torch._codecs.shares import machines_of, neighbours_of, own_elements
from psrt.torch._gradients.gradients import Gradients
from psrt.worker.operation import Operation


def on_servers(gradients: Gradients, tensor: TensorSpec) -> bool:
    """Whether the servers keep a residual for the tensor."""
    return parse_spec(tensor.codec).server_feedback and gradients.crosses_servers


def fetch(tensor: TensorSpec, step: int, ranks: tuple[int, ...], into: Floats) -> Operation:
    moved = tensor._replace(name=f"{tensor.name}{SERVER_RESIDUAL} for {list(ranks)}", op=FETCH, ranks=ranks)
    return Operation(moved, None, bytes_of(into), step=step)


def store(tensor: TensorSpec, step: int, rank: int, values: Floats, scale: float) -> Operation:
    moved = tensor._replace(name=f"{tensor.name}{SERVER_RESIDUAL} from {rank}", op=STORE, ranks=(rank,))
    return Operation(moved, bytes_of(values), None, step=step, scale=scale)


def run(gradients: Gradients, operations: Iterable[Operation]) -> None:
    engine, listed = gradients.group.engine, list(operations)
    engine.submit(listed)
    engine.wait(listed)


def for_each_machine(gradients: Gradients, of_servers: Floats) -> Floats:
    """What every machine adds to its push, so that the result gains the servers' residual once."""
    return of_servers / np.float32(len(machines_of(gradients.group))) if gradients.op == "sum" else of_servers


def _add_servers(gradients: Gradients, snapshot: Snapshot, of_servers: Floats) -> None:
    snapshot.put(RESIDUAL, for_each_machine(gradients, of_servers) + snapshot.arrays.get(RESIDUAL, np.float32(0)))


def take_from_servers(gradients: Gradients) -> None:
    """Before a job in which they start afresh. It waits for no other rank."""
    engine = gradients.settled().group.engine
    for tensor in map(gradients.tensor, gradients.names):
        if (step := gradients.kept_steps[tensor.name]) and on_servers(gradients, tensor):
            of_servers = np.empty(math.prod(tensor.shape), np.float32)
            run(gradients, [fetch(tensor, step, (engine.rank,), of_servers)])
            _add_servers(gradients, engine.states.settled(tensor.name, step), of_servers)


def hand_over(gradients: Gradients, changed: Mapping[torch.Tensor, TensorSpec]) -> None:
    """Makes what each old codec left, on workers and servers, the state that the new one starts from."""
    engine, neighbours = gradients.group.engine, neighbours_of(gradients.group, gradients.group.engine.rank)
    operations, fetched = [], []
    for parameter, old in changed.items():
        step, length = gradients.kept_steps[old.name], math.prod(old.shape)
        if not step or not parse_spec(old.codec).stateful:
            continue
        snapshot, codec = engine.states.settled(old.name, step), parse_spec(old.codec)
        arrays = snapshot.arrays
        if codec.per_rank != parse_spec(gradients.tensor(parameter).codec).per_rank and len(neighbours) > 1:
            share = own_elements(gradients.group, old, engine.rank)
            for slot in (slot for slot in (RESIDUAL, MOMENTUM) if slot in arrays):
                arrays[slot][: share.start] = arrays[slot][share.stop :] = 0
                joined = TensorSpec(
                    f"{old.name} ({slot})", "float32", (length,), "mean" if codec.per_rank else "sum", ranks=neighbours
                )
                operations.append(Operation(joined, bytes_of(arrays[slot]), bytes_of(arrays[slot])))
        if on_servers(gradients, old):
            fetched.append((snapshot, np.empty(length, np.float32)))
            operations.append(fetch(old, step, old.ranks, fetched[-1][1]))
    run(gradients, operations)
    for snapshot, of_servers in fetched:
        _add_servers(gradients, snapshot, of_servers)
