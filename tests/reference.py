"""Each codec's maths in NumPy, sharing no code with psrt: x in, what a decoder gets back out."""

import hashlib
import math

import numpy as np

SERVER = -1

LLOYD_MAX = {
    1: [0.7979],
    2: [0.4528, 1.5104],
    3: [0.2451, 0.7560, 1.3439, 2.1519],
    4: [0.1284, 0.3880, 0.6568, 0.9423, 1.2562, 1.6180, 2.0690, 2.7326],
}


def stream(name, step, sender, seed=0):
    digest = hashlib.blake2b(f"{seed}/{step}/{sender}/{name}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def splitmix(key, numbers):
    z = np.uint64(key) + (numbers.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return z ^ z >> np.uint64(31)


def flips(key, start, count, which_pass):
    index = np.arange(start, start + count)
    bits = splitmix(key, 2 * (index // 64) + which_pass) >> (index % 64).astype(np.uint64) & np.uint64(1)
    return 1 - 2 * bits.astype(float)


def hadamard(count):
    matrix = np.ones((1, 1))
    while len(matrix) < count:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix / math.sqrt(count)


def rotate(x, key, bits=2, block=256, passes=1):
    out, start = x.astype(float), 0
    levels = np.array([-level for level in reversed(LLOYD_MAX[bits])] + LLOYD_MAX[bits])
    while len(x) - start >= 32:
        count = min(block, 2 ** int(math.log2(len(x) - start)))
        matrix, signs = hadamard(count), [flips(key, start, count, p) for p in range(passes)]
        y = out[start : start + count]
        if y.any():
            for sign in signs:
                y = matrix @ (sign * y)
            q = levels[np.abs((y / np.sqrt(np.mean(y**2)))[:, None] - levels).argmin(1)]
            y = q * (y @ y) / (y @ q)
            for sign in reversed(signs):
                y = sign * (matrix @ y)
            out[start : start + count] = y
        start += count
    return out


def by_block(x, block, function):
    return np.concatenate([function(x[i : i + block].astype(float)) for i in range(0, len(x), block)] or [x])


def onebit(x, key, block=256):
    def two_means(values):
        out = np.empty_like(values)
        for side in (values < 0, values >= 0):
            out[side] = values[side].mean() if side.any() else 0
        return out

    return by_block(x, block, two_means)


def topk(x, key, ratio=0.01, block=4096, k=None):
    def largest(values):
        keep = math.ceil((k or max(1, round(ratio * block))) * len(values) / block)
        out, order = np.zeros_like(values), np.argsort(-np.abs(values), kind="stable")[:keep]
        out[order] = values[order]
        return out

    return by_block(x, block, largest)


def fp16(x, key):
    with np.errstate(over="ignore"):
        return x.astype(np.float32).astype(np.float16).astype(float)


def bf16(x, key):
    mantissa, exponent = np.frexp(x.astype(np.float32).astype(float))
    return np.ldexp(np.rint(mantissa * 256) / 256, exponent)


def none(x, key):
    return x.astype(float)


CODECS = {codec.__name__: codec for codec in (none, fp16, bf16, rotate, onebit, topk)}
WITH_FEEDBACK = {"onebit", "topk"}


def parse(spec):
    name, _, rest = spec.partition(":")
    pairs = (item.split("=") for item in rest.split(",") if item)
    return name, {key: float(value) if "." in value else int(value) for key, value in pairs}


def round_trip(spec, x, name="x", step=0, sender=0):
    codec, settings = parse(spec)
    settings.pop("feedback", None)
    return CODECS[codec](x, stream(name, step, sender, settings.pop("seed", 0)), **settings)


class Job:
    """One tensor's rounds: each machine compresses, and the server compresses the mean."""

    def __init__(self, spec, name):
        codec, settings = parse(spec)
        self.spec, self.name, self.step = spec, name, 0
        self.feedback = settings.get("feedback", codec in WITH_FEEDBACK)
        self.residuals = {}

    def _send(self, x, sender):
        x = (x + self.residuals.get(sender, 0)).astype(np.float32)
        sent = round_trip(self.spec, x, self.name, self.step, sender)
        if self.feedback:
            self.residuals[sender] = x - sent
        return sent

    def mean(self, inputs):
        result = self._send(np.mean([self._send(x, machine) for machine, x in enumerate(inputs)], 0), SERVER)
        self.step += 1
        return result


def agrees(actual, expected, outliers=0.02):
    """Equal to rounding, but for the few blocks in which rounding tipped a value over a threshold."""
    actual, expected = np.ravel(actual), np.ravel(expected)
    wrong = ~(np.abs(actual - expected) <= 1e-5 * np.abs(expected).max(initial=0))
    return wrong.sum() <= outliers * len(expected)
