"""Memory that processes of one host share.

Memory files have no name in /dev/shm, so they cannot collide, outlive the job, or hit that mount's size limit.
"""

import mmap
import os
import secrets

from psrt import _native
from psrt.protocol.messages import SharedRegion


class OwnedRegion:
    """Costs memory only for the pages that are touched."""

    def __init__(self, size: int) -> None:
        token = secrets.token_hex(12)
        self._descriptor = _native.anonymous_file(f"psrt-{token}", size)
        try:
            self.memory = _mapped(self._descriptor)
        except OSError:
            self.close()
            raise
        self.reference = SharedRegion(os.getpid(), self._descriptor, token)

    def close(self) -> None:
        """The memory goes when its last view does."""
        os.close(self._descriptor)


def open_region(region: SharedRegion) -> memoryview:
    """Raises OSError where the owner is out of sight, as in another container."""
    path = f"/proc/{region.pid}/fd/{region.descriptor}"
    if not os.readlink(path).startswith(f"/memfd:psrt-{region.token}"):
        raise FileNotFoundError(f"{path} belongs to another process")
    descriptor = os.open(path, os.O_RDWR | os.O_CLOEXEC)
    try:
        return _mapped(descriptor)
    finally:
        os.close(descriptor)


def _mapped(descriptor: int) -> memoryview:
    return memoryview(mmap.mmap(descriptor, 0))
