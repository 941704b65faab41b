"""The codecs that are written as plug-ins."""

import math
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from psrt.compression.plugin import BlockContext, Floats, NumpyCodec, pack_bits, unpack_bits
from psrt.compression.settings import fraction, positive, whole


class U8Bit(NumpyCodec):
    name = "u8bit"
    advice = "as dense at 8 bits, but in NumPy; quant:bits=8 is far faster"
    contractive = True
    # Cubes, so that small values are fine-grained.
    _MAGNITUDES = (np.arange(128) ** 3 / 127**3).astype(np.float32)
    _MIDPOINTS = np.append((_MAGNITUDES[:-1] + _MAGNITUDES[1:]) / 2, np.float32(2))
    _VALUES = np.concatenate([_MAGNITUDES, -_MAGNITUDES])

    def max_bytes(self, count: int) -> int:
        return 4 + count

    def encode(self, x: Floats, context: BlockContext) -> bytes:
        largest = np.abs(x).max()
        shares = np.abs(x) / largest
        below = (np.cbrt(shares) * 127).astype(np.uint8)
        codes = below + (shares > self._MIDPOINTS.take(below)) + (x < 0) * np.uint8(128)
        return bytes(largest.tobytes() + codes.tobytes())

    def decode(self, payload: bytes, count: int, context: BlockContext) -> NDArray[Any]:
        values: Floats = self._VALUES * np.frombuffer(payload, np.float32, 1)
        return values.take(np.frombuffer(payload, np.uint8, offset=4))


class Sketch(NumpyCodec):
    name = "sketch"
    advice = "quantile bins, in NumPy; it flattens the largest values"
    settings = {"quantiles": whole(64, 2, 256)}
    contractive = True

    @property
    def _bits(self) -> int:
        return int(self.values["quantiles"] - 1).bit_length()

    def max_bytes(self, count: int) -> int:
        return int(4 * self.values["quantiles"] + self._bits * -(-count // 8))

    def encode(self, x: Floats, context: BlockContext) -> bytes:
        bins, ordered = self.values["quantiles"], np.sort(x)
        ends = ordered[(np.arange(1, bins) * len(x) - 1) // bins]
        codes = np.zeros(len(x), np.uint8)
        for end in ends:  # these comparisons vectorise, and a search does not
            codes += x > end
        means = np.bincount(codes, x, bins) / np.maximum(np.bincount(codes, minlength=bins), 1)
        return bytes(means.astype(np.float32).tobytes() + pack_bits(codes, self._bits))

    def decode(self, payload: bytes, count: int, context: BlockContext) -> NDArray[Any]:
        means = np.frombuffer(payload, np.float32, self.values["quantiles"])
        return means.take(unpack_bits(payload[means.nbytes :], count, self._bits))


class AdaQ(NumpyCodec):
    name = "adaq"
    advice = "indices and two means, in NumPy; slow to converge, as topk is"
    settings = {"ratio": fraction(0.03)}
    contractive = feedback_by_default = True
    _HEAD = struct.Struct("<ffH")  # the two means, and how many of the places are the positives'

    def max_bytes(self, count: int) -> int:
        return self._HEAD.size + 2 * (math.ceil(self.values["ratio"] * count) + 2)

    def encode(self, x: Floats, context: BlockContext) -> bytes:
        ordered, means, places = np.sort(x), [], []
        for sizes, descending in ((x, ordered[::-1]), (-x, -ordered)):
            keep = math.ceil(self.values["ratio"] * np.count_nonzero(sizes > 0))
            least = descending[keep - 1] if keep else np.inf
            places.append(np.concatenate([np.flatnonzero(sizes > least), np.flatnonzero(sizes == least)])[:keep])
            means.append(x[places[-1]].mean(dtype=np.float64) if keep else 0)
        return self._HEAD.pack(*means, len(places[0])) + np.concatenate(places).astype(np.uint16).tobytes()

    def decode(self, payload: bytes, count: int, context: BlockContext) -> NDArray[Any]:
        above, below, positives = self._HEAD.unpack_from(payload)
        places, x = np.frombuffer(payload, np.uint16, offset=self._HEAD.size), np.zeros(count, np.float32)
        x[places[:positives]], x[places[positives:]] = above, below
        return x


class Inceptionn(NumpyCodec):
    name = "inceptionn"
    advice = "an absolute error bound, in NumPy; set it well below your gradients"
    settings = {"error_bound": positive(1e-5)}
    contractive = True
    _WIDTHS = (np.int8, np.int16, np.float32)  # of classes 1 to 3; class 0 is dropped

    def max_bytes(self, count: int) -> int:
        return 4 + 2 * -(-count // 8) + 4 * count

    def encode(self, x: Floats, context: BlockContext) -> bytes:
        step = np.float32(2 * self.values["error_bound"] * context.loss_scale)
        with np.errstate(over="ignore"):
            steps = np.rint(x / step)
        sizes = np.abs(steps)
        classes = (sizes > 0).view(np.uint8) + (sizes > 127) + (sizes > 32767)
        values = [
            (x if n == 3 else steps).compress(classes == n).astype(kind) for n, kind in enumerate(self._WIDTHS, 1)
        ]
        return b"".join([step.tobytes(), pack_bits(classes, 2), *(part.tobytes() for part in values)])

    def decode(self, payload: bytes, count: int, context: BlockContext) -> NDArray[Any]:
        step, classes = np.frombuffer(payload, np.float32, 1), unpack_bits(payload[4:], count, 2)
        x, at = np.zeros(count, np.float32), 4 + 2 * -(-count // 8)
        for number, kind in enumerate(self._WIDTHS, 1):
            places = np.flatnonzero(classes == number)
            values: NDArray[Any] = np.frombuffer(payload, kind, len(places), at)
            x[places], at = values if number == 3 else values * step, at + values.nbytes
        return x
