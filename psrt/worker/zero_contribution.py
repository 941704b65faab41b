"""What a rank that has joined submits in place of the tensors that the others are exchanging."""

from collections.abc import Iterator

import numpy as np

from psrt._native import WorkerCore
from psrt.compression.arrays import encoded
from psrt.errors import PsrtError
from psrt.protocol import wire
from psrt.protocol.messages import Demand, Demands, TensorSpec
from psrt.worker.operation import Operation
from psrt.worker.registry import layout_for


def zero_contributions(message: Demands, rank: int, core: WorkerCore) -> Iterator[Operation]:
    """For the rounds that this rank has yet to submit. Submit each before taking the next."""
    for demand in message.demands:
        tensor = wire.unpack_tensor(demand.tensor)
        if rank in (tensor.ranks or (rank,)) and demand.round == core.next_round(encoded(tensor.name)):
            yield _zero_contribution(tensor, demand, rank)


def _zero_contribution(tensor: TensorSpec, demand: Demand, rank: int) -> Operation:
    if tensor.root == rank:
        raise PsrtError(f"rank {rank} has called join(), so it cannot be the root of {tensor.name!r}")
    layout = layout_for(tensor)
    if tensor.op != "mean" and not (layout.codec.per_rank or layout.codec.values["clip"]):
        return Operation(tensor, None, None, step=demand.step, scale=demand.scale)
    # A mean counts every rank, stages need values from all, and a codec's residual goes on draining.
    zeros = np.zeros(layout.dense_bytes, np.uint8).data
    return Operation(tensor, zeros, zeros, step=demand.step, scale=demand.scale, checks_finite=True)
