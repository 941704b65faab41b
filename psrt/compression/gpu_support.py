"""Which codecs have GPU kernels."""

from psrt._native import Format, Kind
from psrt.compression.codec import Codec
from psrt.compression.summable import Thc

TILE = 4096  # the elements of a thread block, as in csrc/shared/job.h


def has_kernel(format: Format) -> bool:
    """For blocks of up to TILE elements."""
    return format.kind not in (Kind.float64, Kind.blocks, Kind.opaque)


def missing_kernel(codec: Codec, up: Format | None, down: Format | None, chunk_length: int) -> str | None:
    """What keeps a tensor's codec on the CPU. Without a format, that direction is dense."""
    if codec.values["clip"]:
        return "clipping"
    if codec.per_rank and (codec.stateful or not isinstance(codec, Thc)):
        return "thc with momentum or gamma" if isinstance(codec, Thc) else codec.name
    for format, owner in ((up, codec), (down, codec.downlink)):
        if format and not has_kernel(format):
            return owner.name
    return f"a block of over {TILE} elements" if chunk_length > TILE else None
