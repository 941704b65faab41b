"""The noise in a mean that went through an unbiased codec which spreads its error evenly over each block."""

import math
from typing import NamedTuple

from psrt.compression.quantizers import Rotate
from psrt.compression.spec import parse_spec


class Noise(NamedTuple):
    up: float  # the energy that encoding adds, over its input's
    down: float
    block: int
    first_step: int


class Senders(NamedTuple):
    ranks: int
    concentration: float  # the sum of the squares of the machines' shares of the ranks
    passes: int  # the exchanges that were added up for one optimizer step


def noise_of(spec: str) -> Noise | None:
    """Feedback cancels noise over time, and the codec's own momentum or clipping changes the norms."""
    codec = parse_spec(spec)
    if not isinstance(codec, Rotate) or codec.stateful or codec.values["clip"]:
        return None
    down = codec.downlink.added_energy if isinstance(codec.downlink, Rotate) else 0.0
    return Noise(codec.added_energy, down, codec.values["block"], codec.values["dense_warmup"])


def relative_noise(noise: Noise, senders: Senders, sent: float, received: float) -> float:
    """Its energy over the true mean's. `sent` sums the ranks' squared norms, and `received` is the result's.

    Each rank's gradient is taken as a common part plus one of its own. Machines err independently, so the more of the
    mean is common, the more of the way up's noise averages out.
    """
    if not 0 < sent + received < math.inf:
        return math.nan
    ranks, concentration, passes = senders
    independent = sent / ranks**2  # the mean's energy if nothing were common
    excess = max(0.0, received / (1 + noise.down) - (1 + noise.up) * independent)
    common = excess / (1 - 1 / ranks + noise.up * (concentration - 1 / ranks)) if ranks > 1 else 0.0
    agreement = min(1.0, common / (independent + common * (1 - 1 / ranks))) if common else 0.0
    gain = (1 + noise.up * (1 - agreement * (1 - concentration))) * (1 + noise.down)
    return (gain - 1) / (1 + (passes - 1) * agreement)
