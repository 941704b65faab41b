"""Operations that take several rounds. Each is a generator of plain operations, and resumes when the last is done."""

import functools
import math
from collections.abc import Generator, Iterator

import numpy as np

from psrt import _native
from psrt._native import Product
from psrt.compression.codec import RESIDUAL, WARM_START
from psrt.compression.direction import bytes_of
from psrt.compression.plugin import Floats
from psrt.compression.streams import EVERYONE
from psrt.compression.summable import PowerSgd
from psrt.worker.operation import Operation
from psrt.worker.resident import Resident


def has_stages(operation: Operation) -> bool:
    codec = operation.layout.codec
    return codec.per_rank or bool(codec.values["clip"])


def stages(operation: Operation, ranks: int) -> Iterator[Operation]:
    """Sets `operation.finite` when it ends."""
    if operation.resident:
        yield from _on_shared_grid_of_device(operation, operation.resident, ranks)
        return
    layout, source, target = operation.layout, operation.source, operation.target
    assert source is not None and target is not None
    if layout.codec.values["clip"]:
        source = yield from _clipped(operation, source)
    if not layout.codec.per_rank:
        yield (whole := operation.stage(operation.tensor, source, target, state=operation.state))
        operation.finite = whole.finite
        return
    run = operation.run(0, layout.chunks)
    x = layout.widened(run, source)
    if not layout.lossy:
        yield _exact(operation, x, "mean", "the dense form")
    elif isinstance(layout.codec, PowerSgd):
        x = yield from _low_rank(operation, layout.codec, x)
    else:
        yield from _on_shared_grid(operation, x)
    layout.narrow(x, 1 if operation.tensor.op == "mean" else ranks, target)
    operation.finite = layout.is_finite(target)


def _exact(operation: Operation, values: Floats, op: str, what: str, stands_for: int | None = None) -> Operation:
    """In place. The label lets ranks that disagree about the tensor say how."""
    tensor = operation.tensor
    label = f"{what} of {tensor.dtype} with shape {list(tensor.shape)} for {tensor.codec} {tensor.label}".strip()
    described = tensor._replace(dtype="float32", shape=values.shape, op=op, codec="none", label=label)
    stage = operation.stage(described, bytes_of(values), bytes_of(values))
    stage.dense_ratio = 1.0 if stands_for is None else stands_for / max(1, values.nbytes)
    return stage


def _clipped(operation: Operation, source: memoryview) -> Generator[Operation, None, memoryview]:
    layout, limit = operation.layout, operation.layout.codec.values["clip"]
    x = layout.widened(None, source)
    energy = float(np.einsum("i,i", x, x, dtype=np.float64))
    if limit == "rms":  # GRACE's: no element may exceed the root mean square of the ranks' norms
        with np.errstate(over="ignore"):
            mean = np.array([energy], np.float32)
        yield _exact(operation, mean, "mean", "the squared norm", 0)
        if math.isfinite(bound := math.sqrt(mean[0])):
            x.clip(-bound, bound, out=x)
    elif (bound := limit * operation.units.loss_scale) < math.sqrt(energy) < math.inf:
        x *= np.float32(bound / math.sqrt(energy))
    clipped = np.empty(layout.dense_bytes, np.uint8).data
    layout.narrow(x, 1, clipped)
    return clipped


def _on_shared_grid(operation: Operation, x: Floats) -> Iterator[Operation]:
    layout, grid = operation.layout, operation.layout.up.format
    assert grid is not None
    ranges = np.empty(-(-len(x) // grid.block), np.float32)
    _native.grid_ranges(grid, x, len(x), layout.stream(operation.run(0, 0), EVERYONE), ranges)
    yield _exact(operation, ranges, "max", "the ranges", 0)
    yield operation.stage(
        operation.tensor._replace(dtype="float32", op="mean"), bytes_of(x), bytes_of(x), ranges=ranges
    )


def _on_shared_grid_of_device(operation: Operation, resident: Resident, ranks: int) -> Iterator[Operation]:
    """The same two rounds. No other operation with stages stays on a device."""
    layout, grid = operation.layout, operation.layout.up.format
    assert grid is not None
    ranges = np.empty(-(-layout.length // grid.block), np.float32)
    agreeing = _exact(operation, ranges, "max", "the ranges", 0)
    agreeing.prologue = functools.partial(resident.rounds.find_ranges, operation, ranges)
    yield agreeing
    mean = operation.tensor._replace(dtype="float32", op="mean")
    scaled = resident.scaled(1 if operation.tensor.op == "mean" else ranks)
    yield (summing := operation.stage(mean, None, None, ranges=ranges, resident=scaled))
    operation.finite = summing.finite


def _warm_start(operation: Operation, rank: int, columns: int) -> Floats:
    """The last round's right factor, with fresh random vectors for those that it lacks."""
    assert operation.state is not None
    kept = operation.state.kept.arrays.get(WARM_START)
    usable = kept is not None and kept.size == rank * columns
    right = kept.reshape(rank, columns).copy() if kept is not None and usable else np.zeros((rank, columns), np.float32)
    if (lacking := ~right.any(axis=1)).any():
        draws = np.random.Philox(key=operation.layout.stream(operation.run(0, 0), EVERYONE)).random_raw(right.shape)
        right[lacking] = (draws[lacking] >> np.uint64(40)) / 2**23 - 1
    _native.orthonormalise(right, rank, columns)  # the same span, at a size that cannot overflow
    return right


def _low_rank(operation: Operation, codec: PowerSgd, x: Floats) -> Generator[Operation, None, Floats]:
    matrix, state = codec.matrix(operation.tensor.shape), operation.state
    assert matrix is not None and state is not None
    rows, columns, rank = matrix
    left, right = np.empty((rank, rows), np.float32), _warm_start(operation, rank, columns)
    _native.multiply(Product.left, x, left, right, *matrix)
    yield _exact(operation, left, "mean", "the left factor", 0)
    _native.orthonormalise(left, rank, rows)
    _native.multiply(Product.right, x, left, right, *matrix)
    yield _exact(operation, right, "mean", "the right factor", operation.layout.dense_bytes)
    result = np.empty_like(x)
    _native.multiply(Product.matrix, result, left, right, *matrix)
    state.candidate.arrays[WARM_START][:] = right.reshape(-1)
    if RESIDUAL in state.candidate.arrays:
        with np.errstate(all="ignore"):
            np.subtract(x, result, out=state.candidate.arrays[RESIDUAL])
    return result
