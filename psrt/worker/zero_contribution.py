"""What a rank that has joined submits in place of the tensors that the others are exchanging."""

import numpy as np

from psrt.compression.layout import layout_of
from psrt.compression.state import Units
from psrt.errors import PsrtError
from psrt.protocol import wire
from psrt.protocol.messages import Demand
from psrt.worker.operation import Operation


def zero_contribution(demand: Demand, rank: int) -> Operation:
    tensor = wire.unpack_tensor(demand.tensor)
    if tensor.label.startswith(f"a copy from rank {rank} "):
        raise PsrtError(f"rank {rank} has called join(), so it cannot be the root of {tensor.name!r}")
    units = Units(demand.rate, demand.scale)
    if tensor.op != "mean":
        return Operation(tensor, None, None, step=demand.step, units=units)
    # A mean counts every rank, and a codec's residual goes on draining.
    zeros = np.zeros(layout_of(tensor.dtype, tensor.shape, tensor.op, tensor.codec).dense_bytes, np.uint8).data
    return Operation(tensor, zeros, zeros, step=demand.step, units=units, checks_finite=True)
