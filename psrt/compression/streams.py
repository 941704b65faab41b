"""Random streams, as functions of (seed, tensor, kept steps, sender). Kernels add the position."""

from psrt import _native
from psrt.compression.arrays import encoded

# Machines send under their worker ids.
SERVER, EVERYONE = -1, -2


def stream_key(seed: int, name: str, step: int, sender: int) -> int:
    return _native.stream_key(seed, encoded(name), step, sender)
