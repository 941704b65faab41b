"""Wrappers that some ranks have dropped. Their codec state stays while any other rank could still save it."""

from psrt.errors import ProtocolError
from psrt.protocol.messages import Release

_MOST_WRAPPERS = 1 << 16


class Releases:
    def __init__(self, live: set[int]) -> None:
        self._live = live
        self._released_by: dict[Release, set[int]] = {}

    def completes(self, rank: int, release: Release) -> bool:
        """Whether this rank was the last to hold the wrapper."""
        if len(self._released_by) >= _MOST_WRAPPERS:
            raise ProtocolError(f"more than {_MOST_WRAPPERS} wrappers exist on some ranks and not on others")
        ranks, holders = self._released_by.setdefault(release, set()), self._live
        ranks.add(rank)
        if not ranks >= (holders.intersection(release.ranks) if release.ranks else holders):
            return False
        del self._released_by[release]
        return True
