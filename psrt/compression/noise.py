"""The noise in a mean that went through `rotate`, which is unbiased and spreads its error evenly over each block."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from psrt.compression.layout import layout_of
from psrt.compression.quantizers import Rotate
from psrt.compression.spec import parse_spec

Numbers = NDArray[np.float64]  # one for each tensor


class Noise(NamedTuple):
    """Zeros for a tensor that has none of this kind."""

    up: Numbers  # the energy that encoding adds, over its input's
    down: Numbers
    down_in_pair: Numbers  # between two machines
    block: Numbers
    first_step: Numbers

    def way_down(self, is_pair: bool) -> Numbers:
        return self.down_in_pair if is_pair else self.down


class Senders(NamedTuple):
    ranks: int
    concentration: float  # the sum of the squares of the machines' shares of the ranks
    is_pair: bool
    passes: int = 1  # the exchanges that were added up for one optimizer step


def is_noisy(spec: str) -> bool:
    """Feedback cancels noise over time, and the codec's own momentum or clipping changes the norms."""
    codec = parse_spec(spec)
    return isinstance(codec, Rotate) and not (codec.stateful or codec.values["clip"])


def _facts(spec: str, shape: tuple[int, ...]) -> tuple[float, ...]:
    if not (isinstance(codec := parse_spec(spec), Rotate) and is_noisy(spec)):
        return (0,) * len(Noise._fields)
    down = codec.downlink.added_energy if isinstance(codec.downlink, Rotate) else 0.0
    in_pair = 0.0 if layout_of("float32", shape, "mean", spec).native.pairs else down
    return codec.added_energy, down, in_pair, codec.values["block"], codec.values["dense_warmup"]


def noise_table(specs: Sequence[str], shapes: Sequence[tuple[int, ...]]) -> Numbers:
    """Its rows are the fields of `Noise`."""
    return np.array(list(map(_facts, specs, shapes)), float).reshape(-1, len(Noise._fields)).T


def noise_at(table: Numbers, steps: NDArray[np.int64]) -> Noise:
    """None during a codec's warm-up."""
    return Noise(*table * (steps >= Noise(*table).first_step))


def agreement_of(noise: Noise, senders: Senders, sent: Numbers, received: Numbers) -> Numbers:
    """The share of the true mean's energy that all ranks' gradients have in common, or NaN after an overflow.

    `sent` sums the ranks' squared norms, and `received` is the result's.
    """
    ranks, concentration, *_ = senders
    independent = sent / ranks**2  # the mean's energy if nothing were common
    with np.errstate(all="ignore"):
        excess = np.maximum(received / (1 + noise.way_down(senders.is_pair)) - (1 + noise.up) * independent, 0)
        common = excess / (1 - 1 / ranks + noise.up * (concentration - 1 / ranks)) if ranks > 1 else 0 * excess
        return np.minimum(1, common / (independent + common * (1 - 1 / ranks)))


def relative_noise(noise: Noise, senders: Senders, agreement: Numbers) -> Numbers:
    """Its energy over the true mean's. Machines err independently, so on a common part their noise averages out."""
    gain = (1 + noise.up * (1 - agreement * (1 - senders.concentration))) * (1 + noise.way_down(senders.is_pair))
    return (gain - 1) / (1 + (senders.passes - 1) * agreement)
