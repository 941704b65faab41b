"""Freeing what a worker keeps for a wrapper, once no rank has that wrapper."""

import collections

from psrt.compression.state import StateStore
from psrt.protocol.messages import Release
from psrt.worker.pacing import Pacing


class Releases:
    def __init__(self, states: StateStore, pacing: Pacing) -> None:
        self._states, self._pacing = states, pacing
        self._new: collections.deque[Release] = collections.deque()
        self._reported: set[Release] = set()

    def add(self, release: Release) -> None:
        """Takes no lock, since the garbage collector may call it on any thread at any moment."""
        self._new.append(release)

    def to_report(self) -> list[Release]:
        new = [self._new.popleft() for _ in range(len(self._new))]
        self._reported.update(new)
        return new

    def report_again(self) -> None:
        """The scheduler counts afresh in each generation."""
        self._new.extend(self._reported)

    def free(self, release: Release) -> None:
        self._reported.discard(release)
        self._states.forget_all_under(f"{release.wrapper}/")
        self._pacing.remove(release.wrapper)
