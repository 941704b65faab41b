"""Memory that processes of one host share.

Memory files have no name in /dev/shm, so they cannot collide, outlive the job, or hit that mount's size limit.
"""

import bisect
import fcntl
import mmap
import os
import secrets

from psrt.protocol.messages import SharedRegion

ALIGNMENT = 64


class OwnedRegion:
    """Costs memory only for the pages that are touched."""

    def __init__(self, size: int) -> None:
        token = secrets.token_hex(12)
        self._descriptor = os.memfd_create(f"psrt-{token}", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        try:
            os.ftruncate(self._descriptor, size)
            # A peer that shrank the file would kill this process with SIGBUS.
            fcntl.fcntl(self._descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL)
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


class Allocator:
    """First fit from the low end, which keeps few pages in use."""

    def __init__(self, size: int) -> None:
        self._holes = [(0, size)]
        self._ends: dict[int, int] = {}

    def allocate(self, length: int) -> int | None:
        length = max(1, -(-length // ALIGNMENT)) * ALIGNMENT
        for index, (start, end) in enumerate(self._holes):
            if end - start >= length:
                self._holes[index : index + 1] = [(start + length, end)] if end - start > length else []
                self._ends[start] = start + length
                return start
        return None

    def free(self, start: int) -> None:
        end, holes = self._ends.pop(start), self._holes
        index = bisect.bisect(holes, (start, end))
        if index < len(holes) and holes[index][0] == end:
            end = holes.pop(index)[1]
        if index and holes[index - 1][1] == start:
            holes[index - 1] = (holes[index - 1][0], end)
        else:
            holes.insert(index, (start, end))
