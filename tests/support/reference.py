"""Each codec's maths in NumPy, sharing no code with psrt: x in, what a decoder gets back out."""

import functools
import hashlib
import math
from typing import NamedTuple

import numpy as np

SERVER, EVERYONE = -1, -2

LLOYD_MAX = {
    1: [0.7979],
    2: [0.4528, 1.5104],
    3: [0.2451, 0.7560, 1.3439, 2.1519],
    4: [0.1284, 0.3880, 0.6568, 0.9423, 1.2562, 1.6180, 2.0690, 2.7326],
}


def stream(name, step, sender, seed=0):
    digest = hashlib.blake2b(f"{seed}/{step}/{sender}/{name.split('/', 1)[-1]}".encode(), digest_size=8).digest()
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


class Draws(NamedTuple):
    """What a sender knows beside its input."""

    own: int
    shared: int
    feedback: bool = False


def block_key(key, start):
    return int(splitmix(key, np.array([start]))[0])


def random_bits(key, start, count):
    key = block_key(key, start)
    z = (np.arange(count, dtype=np.uint32) + np.uint32(key % 2**32)) * np.uint32(0x9E3779B9)
    z = (z ^ z >> 16 ^ np.uint32(key >> 32)) * np.uint32(0x7FEB352D)
    return (z ^ z >> 15) * np.uint32(0x846CA68B)


def uniform(key, start, count):
    return (random_bits(key, start, count) >> 8) / 2**24


def shuffled(key, start, count, keep):
    key, bits = block_key(key, start), max(1, (count - 1).bit_length())
    half, places = (bits + 1) // 2, []
    for place in range(keep):
        while True:
            place = (place ^ key) * 0x9E3779B9 % 2**bits
            place = ((place ^ place >> half) + (key >> 16)) * 0x7FEB352D % 2**bits
            place ^= place >> half
            if place < count:
                break
        places.append((place + (key >> 32) * count // 2**32) % count)
    return places


@functools.cache
def hadamard(count):
    matrix = np.ones((1, 1))
    while len(matrix) < count:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix / math.sqrt(count)


def rotate(x, draws, bits=2, block=256, passes=2):
    out, start = x.astype(float), 0
    levels = np.array([-level for level in reversed(LLOYD_MAX[bits])] + LLOYD_MAX[bits])
    while len(x) - start >= 32:
        count = min(block, 2 ** int(math.log2(len(x) - start)))
        matrix, signs = hadamard(count), [flips(draws.own, start, count, p) for p in range(passes)]
        y = out[start : start + count]
        if y.any():
            key = block_key(draws.own ^ 2**64 - 1, start)
            dither = ((key % 2**32 >> 8) - (key >> 40)) / 2**24 * 4 * np.abs(y).max() / count * (passes == 2)
            energy = y @ y + count * dither**2
            for sign in signs:
                y = matrix @ (sign * y)
            y = y + dither
            q = levels[np.abs((y / np.sqrt(energy / count))[:, None] - levels).argmin(1)]
            y = q * energy / (y @ q)
            for sign in reversed(signs):
                y = sign * (matrix @ y)
            out[start : start + count] = y
        start += count
    return out


def by_block(x, block, function):
    """function(values, start) for each block that is not zero."""
    out = x.astype(float)
    for start in range(0, len(x), block):
        if out[start : start + block].any():
            out[start : start + block] = function(out[start : start + block], start)
    return out


def on_levels(x, start, scale, levels, key=None):
    offsets = 0.5 if key is None else uniform(key, start, len(x))
    return np.sign(x) * np.minimum(np.floor(np.abs(x) / scale * levels + offsets), levels) * scale / levels


def on_powers(x, start, scale, levels, key):
    share, chance, lowest = np.abs(x) / scale, uniform(key, start, len(x)), 2.0 ** (1 - levels)
    below = 2.0 ** np.floor(np.log2(np.maximum(share, lowest)))
    rounded = np.where(share < lowest, lowest * (share / lowest > chance), below * np.floor(share / below + chance))
    return np.sign(x) * rounded * scale


def quant(x, draws, bits=4, block=256, rounding="auto"):
    key = draws.own if rounding == "stochastic" or (rounding == "auto" and not draws.feedback) else None
    return by_block(x, block, lambda v, start: on_levels(v, start, np.abs(v).max(), 2 ** (bits - 1) - 1, key))


def qsgd(x, draws, levels=127, block=128, norm="l2", partition="linear"):
    rounded, order = on_levels if partition == "linear" else on_powers, 2 if norm == "l2" else np.inf
    return by_block(x, block, lambda v, start: rounded(v, start, np.linalg.norm(v, order), levels, draws.own))


def dithering(x, draws, norm="max", **settings):
    return qsgd(x, draws, norm=norm, **settings)


def terngrad(x, draws, block=512):
    def ternary(values, start):
        clipped = values.clip(-(limit := 2.5 * np.sqrt(np.mean(values**2))), limit)
        return on_levels(clipped, start, np.abs(clipped).max(), 1, draws.own)

    return by_block(x, block, ternary)


def natural(x, draws):
    return by_block(x, 1024, lambda v, start: on_powers(v, start, 2.0 ** np.frexp(np.abs(v).max())[1], 127, draws.own))


def u8bit(x, draws):
    def nearest(values, _):
        magnitudes = (np.arange(128) / 127) ** 3 * np.abs(values).max()
        return np.sign(values) * magnitudes[np.searchsorted((magnitudes[1:] + magnitudes[:-1]) / 2, np.abs(values))]

    return by_block(x, 16384, nearest)


def means_of(values, groups):
    out = np.zeros_like(values)
    for group in groups:
        out[group] = values[group].mean() if values[group].size else 0
    return out


def sketch(x, draws, quantiles=64):
    def binned(values, _):
        edges = np.quantile(values, np.arange(1, quantiles) / quantiles, method="inverted_cdf")
        return means_of(values, np.searchsorted(edges, values) == np.arange(quantiles)[:, None])

    return by_block(x, 16384, binned)


def inceptionn(x, draws, error_bound=1e-5):
    steps = np.rint(x.astype(float) / (2 * error_bound))
    return np.where(np.abs(steps) < 2**15, steps * 2 * error_bound, x)


def onebit(x, draws, block=256):
    return by_block(x, block, lambda values, _: means_of(values, (values < 0, values >= 0)))


def signs_with_coins(values, start, key):
    index = np.arange(len(values))
    coins = splitmix(key, start + index // 64 * 64) >> (index % 64).astype(np.uint64) & np.uint64(1)
    return np.where(values == 0, 1 - 2.0 * coins, np.sign(values))


def efsignsgd(x, draws, block=256):
    return by_block(x, block, lambda values, start: signs_with_coins(values, start, draws.own) * np.abs(values).mean())


def signsgd(x, draws):
    return by_block(x, 4096, lambda values, start: signs_with_coins(values, start, draws.own))


def only(x, draws, block, bits, places_of):
    def kept(values, start):
        out, places = np.zeros_like(values), places_of(values, start)
        chosen, key = values[places], None if draws.feedback else draws.own
        if bits < 16:
            chosen = by_block(
                chosen, 256, lambda v, i: on_levels(v, start + i, np.abs(v).max(), 2 ** (bits - 1) - 1, key)
            )
        out[places] = bf16(chosen, draws) if bits == 16 else chosen
        return out

    return by_block(x, block, kept)


def kept_of(count, ratio, block, k=None):
    return math.ceil((k or max(1, round(ratio * block))) * count / block)


def topk(x, draws, ratio=0.01, block=4096, k=None, values=32):
    def largest(v, _):
        return np.sort(np.argsort(-np.abs(v), kind="stable")[: kept_of(len(v), ratio, block, k)])

    return only(x, draws, block, values, largest)


def threshold(x, draws, threshold=0.01, values=32):
    return only(x, draws, 4096, values, lambda v, _: np.flatnonzero(np.abs(v) > threshold))


def randomk(x, draws, ratio=0.1, block=4096, values=32, rescale=0):
    out = only(x, draws, block, values, lambda v, at: shuffled(draws.shared, at, len(v), kept_of(len(v), ratio, block)))
    return by_block(out, block, lambda v, _: v * len(v) / kept_of(len(v), ratio, block)) if rescale else out


def adaq(x, draws, ratio=0.03):
    def two_means(v, _):
        return means_of(v, [np.argsort(-s, kind="stable")[: math.ceil(ratio * (s > 0).sum())] for s in (v, -v)])

    return by_block(x, 16384, two_means)


def fp16(x, draws):
    with np.errstate(over="ignore"):
        return x.astype(np.float32).astype(np.float16).astype(float)


def bf16(x, draws):
    mantissa, exponent = np.frexp(x.astype(np.float32).astype(float))
    return np.ldexp(np.rint(mantissa * 256) / 256, exponent)


def none(x, draws, block=None):
    return x.astype(float)


def thc(inputs, draws, bits=4, block=2048):
    """The mean of the inputs, each with its own draws."""
    out, top = np.zeros(len(inputs[0])), 2**bits - 1
    for start in range(0, len(out), block):
        count = min(block, len(out) - start)
        length = max(32, 1 << (count - 1).bit_length())
        matrix, signs = hadamard(length), flips(draws[0].shared, start, length, 0)
        rotated = [matrix @ (signs * np.pad(x[start : start + count], (0, length - count))) for x in inputs]
        if reach := np.abs(rotated).max():
            chances = [uniform(own, start, length) for own, *_ in draws]
            codes = np.minimum(np.floor((np.array(rotated) / reach + 1) * top / 2 + chances), top)
            out[start : start + count] = (signs * (matrix @ (codes.mean(0) * 2 / top - 1)) * reach)[:count]
    return out


_FUNCTIONS = (
    none, fp16, bf16, rotate, quant, qsgd, dithering, terngrad, natural, u8bit, sketch, inceptionn,
    onebit, efsignsgd, signsgd, topk, threshold, randomk, adaq,
)  # fmt: skip
CODECS = {codec.__name__: codec for codec in _FUNCTIONS} | {
    "signum": signsgd,
    "dgc": topk,
    "sparse": none,
    "union": none,
}
WITH_FEEDBACK = {"onebit", "efsignsgd", "topk", "dgc", "threshold", "randomk", "adaq", "powersgd"}
_COMMON = ("feedback", "seed", "momentum", "nesterov", "clip", "warmup", "dense_warmup", "downlink", "beta", "gamma")


def parse(spec):
    def read(text):
        return text if text[0].isalpha() else int(text) if text.isdigit() else float(text)

    name, _, rest = spec.partition(":")
    return name, {key: read(value) for key, value in (item.split("=") for item in rest.split(",") if item)}


def own_settings(settings):
    return {key: value for key, value in settings.items() if key.split(".")[0] not in _COMMON}


def draws_of(settings, name, step, sender, feedback):
    return Draws(*(stream(name, step, who, settings.get("seed", 0)) for who in (sender, EVERYONE)), feedback)


def round_trip(spec, x, name="x", step=0, sender=0):
    codec, settings = parse(spec)
    draws = draws_of(settings, name, step, sender, settings.get("feedback", codec in WITH_FEEDBACK))
    return CODECS[codec](x, draws, **own_settings(settings))


class Job:
    """One tensor's rounds, on machines of one rank: each compresses, and the server compresses the mean."""

    def __init__(self, spec, name, exact=False):
        self.exact = exact
        self.codec, self.settings = parse(spec)
        if self.codec == "sparseloco":
            self.settings = {"ratio": 1 / 64, "values": 2, "beta": 0.95, "clip": "median", **self.settings}
        self.name, self.step = name, 0
        self.residuals, self.momenta, self.right = {}, {}, None
        self.momentum = self.settings.get("momentum", 0.9 if self.codec == "signum" else 0)
        self.downlink = self.settings.get("downlink", "union" if self.codec == "threshold" else "same")

    def _has_feedback(self, codec, side):
        if self.settings.get("rescale") or (codec, side) == ("randomk", "server"):
            return False
        return self.settings.get("feedback", int(codec in WITH_FEEDBACK)) in (1, side)

    def _own_settings(self):
        settings, ramp = own_settings(self.settings), self.settings.get("warmup", 100)
        if self.codec == "dgc" and self.step < ramp:
            last = round(settings.pop("ratio", 0.01) * 4096)
            settings["k"] = round(1024 * (last / 1024) ** (4 * self.step // ramp / 4))
        return settings

    def _send(self, x, sender, codec, settings):
        feedback = self._has_feedback(codec, "server" if sender == SERVER else "worker")
        x = (x + self.residuals.get(sender, 0) * (1 if sender == SERVER else self.settings.get("beta", 1))).astype(
            np.float32
        )
        sent = CODECS[codec](x, draws_of(self.settings, self.name, self.step, sender, feedback), **settings)
        if feedback:
            self.residuals[sender] = x - sent
        if self.codec == "dgc" and sender in self.momenta:
            self.momenta[sender] = np.where(sent != 0, 0, self.momenta[sender])
        return sent

    def _with_momentum(self, x, machine):
        self.momenta[machine] = m = self.momentum * self.momenta.get(machine, 0) + x
        x = m if self.codec in ("dgc", "signum") or not self.settings.get("nesterov", 1) else x + self.momentum * m
        return x * self.settings.get("gamma", 1) * (1 - self.momentum if self.codec == "signum" else 1)

    def _clipped(self, inputs):
        limit, norms = self.settings.get("clip"), np.linalg.norm(inputs, axis=1)
        if limit == "rms":
            return np.clip(inputs, -(bound := np.sqrt(np.mean(norms**2))), bound)
        limit = np.median(norms) if limit == "median" else limit
        return [x * min(1, limit / norm) for x, norm in zip(inputs, norms, strict=True)] if limit else inputs

    def _low_rank(self, inputs, rows):
        matrices = [(x + self.residuals.get(rank, 0)).reshape(rows, -1) for rank, x in enumerate(inputs)]
        mean = np.mean(matrices, 0)
        if self.right is None:
            source = np.random.Philox(key=draws_of(self.settings, self.name, self.step, 0, False).shared)
            self.right = (
                source.random_raw((self.settings.get("rank", 4), mean.shape[1])).T >> np.uint64(40)
            ) / 2**23 - 1
        left = np.linalg.qr(mean @ self.right)[0]
        self.right = mean.T @ left
        self.residuals = {rank: (matrix - left @ self.right.T).ravel() for rank, matrix in enumerate(matrices)}
        return left @ self.right.T

    def _over_senders(self, inputs):
        settings, sent, chosen = self._own_settings(), [], np.zeros(len(inputs[0]), bool)
        for machine, x in enumerate(inputs):
            owed = (x + self.residuals.get(machine, 0) * self.settings["beta"]).astype(np.float32)
            for start in range(0, len(x), 4096):
                block = np.abs(owed[start : start + 4096])
                largest = np.argsort(-block, kind="stable")[: kept_of(len(block), settings["ratio"], 4096)]
                chosen[start + largest] = True
            sent.append(topk(owed, Draws(0, 0, feedback=True), **settings))
            self.residuals[machine] = owed - sent[-1]
        mean = np.sum(sent, 0) / np.maximum(1, np.count_nonzero(sent, 0))
        draws = draws_of(self.settings, self.name, self.step, SERVER, False)
        return only(mean, draws, 4096, 8, lambda v, start: np.flatnonzero(chosen[start : start + len(v)]))

    def _exchange(self, inputs, rows):
        if self.exact or self.step < self.settings.get(
            "dense_warmup", 0 if self.codec == "dgc" else self.settings.get("warmup", 0)
        ):
            return np.mean(inputs, 0)
        up = down = self.codec, self._own_settings()
        if self.codec == "powersgd":
            return self._low_rank(inputs, rows)
        if self.codec == "sparseloco":
            return self._over_senders(inputs)
        if self.codec == "thc":
            return thc(
                inputs, [draws_of(self.settings, self.name, self.step, m, False) for m in range(len(inputs))], **up[1]
            )
        if self.downlink != "same":
            down = self.downlink, {k.split(".")[1]: v for k, v in self.settings.items() if k.startswith("downlink.")}
        elif self.settings.get("rescale"):
            down = "none", {}
        if len(inputs) == 2 and up[0] == down[0] == "rotate" and not self._has_feedback("rotate", "server"):
            down = ("none", {}) if up[1].get("bits", 2) <= down[1].get("bits", 2) else down
        return self._send(np.mean([self._send(x, machine, *up) for machine, x in enumerate(inputs)], 0), SERVER, *down)

    def mean(self, inputs):
        flat = self._clipped(np.array([np.ravel(x) for x in inputs], float))
        result = self._exchange([self._with_momentum(x, machine) for machine, x in enumerate(flat)], len(inputs[0]))
        self.step += 1
        return result.reshape(inputs[0].shape)


def agrees(actual, expected, outliers=0.02):
    """Equal to rounding, but for the few blocks in which rounding tipped a value over a threshold."""
    actual, expected = np.ravel(actual), np.ravel(expected)
    wrong = ~(np.abs(actual - expected) <= 1e-5 * np.abs(expected).max(initial=0))
    return wrong.sum() <= outliers * len(expected)
