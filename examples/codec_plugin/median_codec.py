"""A codec in one file: each element's sign, times a quantile of its block's magnitudes."""

import numpy as np
from numpy.typing import NDArray

from psrt.codecs import BlockContext, NumpyCodec, fraction, pack_bits, unpack_bits


class Median(NumpyCodec):
    name = "median"
    advice = "1 bit; an outlier does not move the scale"
    settings = {"quantile": fraction(0.5)}

    def max_bytes(self, count: int) -> int:
        return 4 + (count + 7) // 8

    def encode(self, x: NDArray[np.float32], context: BlockContext) -> bytes:
        scale = np.float32(np.quantile(np.abs(x), self.values["quantile"]))
        return scale.tobytes() + pack_bits(x < 0, 1)

    def decode(self, payload: bytes, count: int, context: BlockContext) -> NDArray[np.float32]:
        scale = np.frombuffer(payload, np.float32, 1)[0]
        return np.where(unpack_bits(payload[4:], count, 1), -scale, scale)
