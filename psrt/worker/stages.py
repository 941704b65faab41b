"""Clipping and PowerSGD, which need rounds of their own. Each is a generator, and resumes when its last is done."""

import math
from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from psrt import _native
from psrt._native import Product, TaskOperation
from psrt.compression.arrays import Floats
from psrt.compression.codec import DENSE, RESIDUAL, WARM_START
from psrt.compression.layout import Layout, Run
from psrt.compression.state import Snapshot
from psrt.compression.streams import EVERYONE
from psrt.compression.summable import PowerSgd
from psrt.protocol.messages import TensorSpec
from psrt.worker.registry import exact_stage, layout_for


class Stage(NamedTuple):
    """An exact round, in place."""

    declaration: _native.Declaration
    values: Floats
    dense_ratio: float  # how many bytes of gradient each of its bytes stands for


def layout_in_phase(tensor: TensorSpec, operation: TaskOperation) -> Layout:
    layout = layout_for(tensor)
    return layout.at(operation.step) if operation.leaves_machine else layout.in_phase(DENSE)


def stages(tensor: TensorSpec, operation: TaskOperation) -> Generator[Stage, None, memoryview | None]:
    """Returns the source for the core to go on from, or None once the target holds the result."""
    layout, source, target = layout_in_phase(tensor, operation), operation.source, operation.target
    assert source is not None and target is not None
    if layout.codec.values["clip"]:
        source = yield from _clipped(tensor, layout, source, operation)
    if not (isinstance(layout.codec, PowerSgd) and layout.lossy):
        return source
    result = yield from _low_rank(tensor, layout, operation, layout.widened(operation.state, source))
    layout.narrow(result, target)
    return None


def _mean(tensor: TensorSpec, values: Floats, what: str) -> Stage:
    return Stage(exact_stage(tensor, values.shape, "mean", what), values, 0.0)


def _clipped(
    tensor: TensorSpec, layout: Layout, source: memoryview, operation: TaskOperation
) -> Generator[Stage, None, memoryview]:
    limit, x = layout.codec.values["clip"], layout.widened(None, source)
    energy = float(np.einsum("i,i", x, x, dtype=np.float64))
    if limit == "rms":  # GRACE's: no element may exceed the root mean square of the ranks' norms
        with np.errstate(over="ignore"):
            mean = np.array([energy], np.float32)
        yield _mean(tensor, mean, "the squared norm")
        if math.isfinite(bound := math.sqrt(mean[0])):
            x.clip(-bound, bound, out=x)
    elif limit == "median":  # of the ranks that have anything to send
        norms = np.zeros(operation.ranks, np.float32)
        with np.errstate(over="ignore"):
            own = norms[operation.place] = np.float32(math.sqrt(energy))
        yield Stage(exact_stage(tensor, norms.shape, "sum", "the norms"), norms, 0.0)
        if own and (bound := float(np.median(norms[norms != 0]))) < own < math.inf:
            x *= np.float32(bound / own)
    elif (bound := limit * operation.loss_scale) < math.sqrt(energy) < math.inf:
        x *= np.float32(bound / math.sqrt(energy))
    clipped = _native.new_buffer(layout.dense_bytes)
    layout.narrow(x, clipped)
    return clipped


def _warm_start(kept: Floats | None, stream: int, rank: int, columns: int) -> Floats:
    """The last round's right factor, with fresh random vectors for those that it lacks."""
    usable = kept is not None and kept.size == rank * columns
    right = kept.reshape(rank, columns).copy() if kept is not None and usable else np.zeros((rank, columns), np.float32)
    if (lacking := ~right.any(axis=1)).any():
        draws = np.random.Philox(key=stream).random_raw(right.shape)
        right[lacking] = (draws[lacking] >> np.uint64(40)) / 2**23 - 1
    _native.orthonormalise(right, rank, columns)  # the same span, at a size that cannot overflow
    return right


def _low_rank(
    tensor: TensorSpec, layout: Layout, operation: TaskOperation, x: Floats
) -> Generator[Stage, None, Floats]:
    assert isinstance(layout.codec, PowerSgd)
    matrix, state = layout.codec.matrix(tensor.shape), operation.state
    assert matrix is not None and state is not None
    rows, columns, rank = matrix
    stream = layout.stream(Run(tensor.name, operation.step, 0, 0), EVERYONE)
    left = np.empty((rank, rows), np.float32)
    right = _warm_start(Snapshot(state.kept).arrays.get(WARM_START), stream, rank, columns)
    _native.multiply(Product.left, x, left, right, *matrix)
    yield _mean(tensor, left, "the left factor")
    _native.orthonormalise(left, rank, rows)
    _native.multiply(Product.right, x, left, right, *matrix)
    result, candidate = np.empty_like(x), Snapshot(state.candidate).arrays
    if RESIDUAL in candidate:
        # What this rank's own factor leaves out. Against the mean factor the residuals would have the same mean,
        # but drift apart without bound, and jolt the weights when a rank dies or runs out of batches.
        _native.multiply(Product.matrix, result, left, right, *matrix)
        with np.errstate(all="ignore"):
            np.subtract(x, result, out=candidate[RESIDUAL])
    yield Stage(
        exact_stage(tensor, right.shape, tensor.op, "the right factor"), right, layout.dense_bytes / right.nbytes
    )
    _native.multiply(Product.matrix, result, left, right, *matrix)
    candidate[WARM_START][:] = right.reshape(-1)
    return result
