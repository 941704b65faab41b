"""Random streams, as functions of (seed, tensor, kept steps, sender). Kernels add the position."""

import functools
import hashlib

# Machines send under their worker ids.
SERVER, EVERYONE = -1, -2


@functools.lru_cache(maxsize=4096)
def stream_key(seed: int, name: str, step: int, sender: int) -> int:
    """What precedes a slash numbers the wrapper, which a resumed run may construct in another order."""
    tensor = name.split("/", 1)[-1]
    digest = hashlib.blake2b(
        f"{seed}/{step}/{sender}/{tensor}".encode(errors="backslashreplace"), digest_size=8
    ).digest()
    return int.from_bytes(digest, "little")
