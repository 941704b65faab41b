"""Codecs written in NumPy. psrt frames their blocks, and deals with those that are zero or not finite."""

import struct
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from psrt._native import Format, Kind
from psrt.compression.arrays import Floats
from psrt.compression.codec import Codec, Use

_HEADER = struct.Struct("<I")
_ZERO, _NOT_FINITE = 0, 0xFFFFFFFF


class BlockContext(NamedTuple):
    seed: int  # the same for the block's encoder and its decoders; new for each block, step and sender
    loss_scale: float  # what gradients have been multiplied by


class NumpyCodec(Codec):
    """Subclass this, and name the class in the `psrt.codecs` entry-point group. Settings are in `self.values`."""

    block: ClassVar[int] = 16384  # a power of two, at most 65,536
    contractive: ClassVar[bool] = False  # the error is smaller than the input, which error feedback needs

    def max_bytes(self, count: int) -> int:
        """The longest that `encode` can return for `count` elements."""
        raise NotImplementedError

    def encode(self, x: Floats, context: BlockContext) -> bytes:
        """`x` is a block of finite values, not all zero. Only a tensor's last block is short."""
        raise NotImplementedError

    def decode(self, payload: bytes, count: int, context: BlockContext) -> NDArray[Any]:
        """Must give the same bits on every machine. Any exception means that the payload is corrupt."""
        raise NotImplementedError

    def format(self, use: Use) -> Format:
        return Format(Kind.opaque, self.block, keep=self.max_bytes(self.block))

    def objection_to_feedback(self) -> str | None:
        return None if self.contractive else "it does not declare that its error is smaller than the input"


def encode_blocks(codec: NumpyCodec, x: Floats, first: int, stream: int, loss_scale: float, out: memoryview) -> int:
    written = 0
    for start in range(0, len(x), codec.block):
        block, payload = x[start : start + codec.block], b""
        block.flags.writeable = False  # the residual is taken from it afterwards
        largest = np.maximum(block.max(), -block.min())
        if 0 < largest < np.inf:
            try:
                payload = bytes(codec.encode(block, BlockContext(stream + first + start, loss_scale)))
            except Exception as error:
                raise ValueError(f"{codec.name}'s encode raised {error!r}") from error
            if not 0 < len(payload) <= (most := codec.max_bytes(codec.block)):
                raise ValueError(
                    f"{codec.name}'s encode returned {len(payload)} bytes, not from 1 to max_bytes, {most}"
                )
        _HEADER.pack_into(out, written, len(payload) if largest < np.inf else _NOT_FINITE)
        written += _HEADER.size + len(payload)
        out[written - len(payload) : written] = payload
    return written


def decode_blocks(
    codec: NumpyCodec, payload: memoryview, first: int, stream: int, loss_scale: float, x: Floats
) -> None:
    at = 0
    try:
        for start in range(0, len(x), codec.block):
            block, (length,) = x[start : start + codec.block], _HEADER.unpack_from(payload, at)
            at += _HEADER.size
            if length in (_NOT_FINITE, _ZERO):
                block[:] = np.nan if length == _NOT_FINITE else 0
            else:
                context, at = BlockContext(stream + first + start, loss_scale), at + length
                with np.errstate(all="ignore"):
                    block[:] = codec.decode(bytes(payload[at - length : at]), len(block), context).reshape(len(block))
    except Exception as error:
        raise ValueError(f"{codec.name} cannot decode the payload: {error!r}") from None
    if at != len(payload):
        raise ValueError("the payload's length is not that of its blocks")


def pack_bits(codes: NDArray[Any], bits: int) -> bytes:
    """Codes below 2**bits, for `bits` up to 8, as one plane of ceil(len(codes) / 8) bytes for each bit."""
    masks = (1 << np.arange(bits)).astype(np.uint8)[:, None]
    return np.packbits(codes.astype(np.uint8, copy=False) & masks, axis=1, bitorder="little").tobytes()


def unpack_bits(payload: bytes, count: int, bits: int) -> NDArray[np.uint8]:
    """The inverse of `pack_bits`, from the start of `payload`."""
    planes = np.frombuffer(payload, np.uint8, bits * -(-count // 8)).reshape(bits, -1)
    codes = np.zeros(count, np.uint8)
    for plane in np.unpackbits(planes, axis=1, count=count, bitorder="little")[::-1]:
        codes += codes + plane
    return codes
