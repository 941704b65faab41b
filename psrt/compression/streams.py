"""Random streams, as functions of (seed, tensor, kept steps, sender). Kernels add the position."""

import functools
import hashlib

SERVER = -1  # the sender of results; machines send under their worker ids


@functools.lru_cache(maxsize=4096)
def stream_key(seed: int, name: str, step: int, sender: int) -> int:
    digest = hashlib.blake2b(f"{seed}/{step}/{sender}/{name}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")
