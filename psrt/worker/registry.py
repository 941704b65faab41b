"""Tensors as the core knows them. Each is registered once, and then goes by its handle."""

from psrt import _native
from psrt.compression.arrays import encoded
from psrt.compression.codec import DENSE
from psrt.compression.layout import Layout, layout_of
from psrt.protocol import wire
from psrt.protocol.messages import ShrinkingRanks, TensorSpec

# No rounds: the scheduler says when every rank has come.
BARRIER = TensorSpec("barrier()", "bytes", (0,), "copy")
JOIN = TensorSpec("join()", "bytes", (0,), "copy")

_MOST_NAMES = 1 << 16  # for programs that never use a name twice
_last_by_name: dict[str, tuple[TensorSpec, _native.Registration]] = {}


def layout_for(tensor: TensorSpec) -> Layout:
    return layout_of(tensor.dtype, tensor.shape, tensor.op, tensor.codec)


def registered(tensor: TensorSpec) -> _native.Registration:
    """Raises ValueError for a tensor that cannot be exchanged."""
    last = _last_by_name.get(tensor.name)
    if last is None or last[0] != tensor:
        if len(_last_by_name) >= _MOST_NAMES:
            _last_by_name.clear()
        last = _last_by_name[tensor.name] = tensor, _register(tensor)
    return last[1]


def _register(tensor: TensorSpec) -> _native.Registration:
    layout = layout_for(tensor)
    steady = dense = _with_stages(tensor, layout)
    warm_up = []
    if layout.counts_steps:
        warm_up = [(end, _with_stages(tensor, layout.in_phase(phase))) for end, phase in layout.codec.warm_up]
        dense = _with_stages(tensor, layout.in_phase(DENSE))
    return _native.Registration(warm_up, steady, dense, tensor in (BARRIER, JOIN))


def _declare(
    tensor: TensorSpec,
    layout: Layout,
    ranges: _native.Declaration | None = None,
    summed: _native.Declaration | None = None,
) -> _native.Declaration:
    names = encoded(tensor.name), len(encoded(tensor.owner)), encoded(f"{tensor.codec} {tensor.label}")
    ranks = tensor.ranks, isinstance(tensor.ranks, ShrinkingRanks)
    return _native.Declaration(wire.pack_tensor(tensor), *names, *ranks, layout.native, ranges, summed)


def _with_stages(tensor: TensorSpec, layout: Layout) -> _native.Declaration:
    if not layout.codec.per_rank:
        return _declare(tensor, layout)
    if layout.up.format.kind != _native.Kind.grid:
        return _declare(tensor, layout, summed=exact_stage(tensor, (layout.length,), tensor.op, "the dense form"))
    widened = tensor._replace(dtype="float32")
    ranges = exact_stage(tensor, (-(-layout.length // layout.up.format.block),), "max", "the ranges")
    return _declare(tensor, layout, ranges, _declare(widened, layout_for(widened).in_phase(layout.phase)))


def exact_stage(tensor: TensorSpec, shape: tuple[int, ...], op: str, what: str) -> _native.Declaration:
    """A round of fp32 values under the tensor's name. The label lets ranks that disagree about the tensor say how."""
    label = f"{what} of {tensor.dtype} with shape {list(tensor.shape)} for {tensor.codec} {tensor.label}".strip()
    stage = tensor._replace(dtype="float32", shape=shape, op=op, codec="none", label=label)
    return _declare(stage, layout_for(stage))
