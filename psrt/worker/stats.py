"""What a worker has moved, and how long it took."""

import dataclasses
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from psrt import _native
from psrt.protocol.progress import CODEC_FIGURES, CodecStats


class _WithCodecs:
    """In a slot, since programs take all that `vars()` and `dataclasses.asdict()` give them for numbers."""

    __slots__ = ("codecs",)
    codecs: dict[str, CodecStats]  # by spec


@dataclass
class Stats(_WithCodecs):
    """One rank's totals since `init()`. Subtract an earlier reading to get those of an interval."""

    steps: int = 0  # backward passes whose gradients were exchanged
    bytes_sent: int = 0  # to servers, with psrt's headers, by TCP or shared memory
    bytes_received: int = 0
    dense_bytes_sent: int = 0  # what the payloads sent would have weighed uncompressed
    shared_memory_bytes_sent: int = 0  # the part of `bytes_sent` that bypassed TCP
    encode_seconds: float = 0.0  # CPU time of psrt's threads, which overlaps with backward
    decode_seconds: float = 0.0
    wait_seconds: float = 0.0  # time that the caller spent blocked on results

    def __post_init__(self) -> None:
        self.codecs = {}

    def __sub__(self, earlier: "Stats") -> "Stats":
        interval = Stats(**{name: value - getattr(earlier, name) for name, value in dataclasses.asdict(self).items()})
        interval.codecs = self.codecs
        return interval

    def as_dict(self, prefix: str = "psrt/") -> dict[str, float]:
        """Flat, as TensorBoard and W&B take it."""
        figures = {prefix + name: value for name, value in dataclasses.asdict(self).items()}
        for spec, codec in self.codecs.items():
            tag = re.sub(r"[^\w.-]+", "_", spec)  # loggers refuse or rewrite other characters
            figures |= {f"{prefix}{tag}/{name}": getattr(codec, name) for name in CODEC_FIGURES}
        return figures


class SquaredNorms(NamedTuple):
    """Of one tensor at one step, estimated from a sample."""

    exact: float
    error: float
    result: float
    residual: float


class Meter:
    """The running totals, most of which native threads keep."""

    def __init__(self) -> None:
        self.counters, self.steps, self.wait_seconds = _native.Counters(), 0, 0.0
        self._samples: dict[str, tuple[list[tuple[str, SquaredNorms]], Mapping[str, str]]] = {}  # by wrapper
        self.codecs: dict[str, CodecStats] = {}

    def set_codec_samples(
        self, wrapper: str, norms: list[tuple[str, SquaredNorms]], growing: Mapping[str, str]
    ) -> None:
        """Each of `norms` comes with its codec's spec, and `growing` names a tensor by that."""
        samples = {**self._samples, wrapper: (norms, growing)}
        by_codec, named, codecs = dict[str, list[SquaredNorms]](), dict[str, str](), {}
        for of_tensors, of_codecs in samples.values():
            named |= of_codecs
            for spec, of_tensor in of_tensors:
                by_codec.setdefault(spec, []).append(of_tensor)
        for spec, tensors in by_codec.items():
            exact, *others = map(math.fsum, zip(*tensors, strict=True))
            error, result, residual = (math.sqrt(other / exact) if exact else 0.0 for other in others)
            codecs[spec] = CodecStats(spec, len(tensors), error, result, residual, named.get(spec, ""))
        self._samples, self.codecs = {name: held for name, held in samples.items() if held[0]}, codecs

    def read(self) -> Stats:
        stats = Stats(self.steps, *self.counters.read(), self.wait_seconds)
        stats.codecs = dict(self.codecs)
        return stats
