"""What a plug-in codec is written with. docs/plug-ins.md shows one."""

from psrt.compression.plugin import BlockContext, NumpyCodec, pack_bits, unpack_bits
from psrt.compression.settings import fraction, one_of, positive, switch, whole

__all__ = [
    "BlockContext",
    "NumpyCodec",
    "fraction",
    "one_of",
    "pack_bits",
    "positive",
    "switch",
    "unpack_bits",
    "whole",
]
