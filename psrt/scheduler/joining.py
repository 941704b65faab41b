"""Ranks that have run out of batches, and the rounds that they must answer for those that have not."""

from psrt.protocol.messages import Demand, Demands, Join, Joined, Message


class Joining:
    def __init__(self, live: set[int]) -> None:
        self._live = live
        self._joined: dict[int, None] = {}
        self._latest: dict[bytes, Demand] = {}

    def release(self) -> list[tuple[int, Message]]:
        """Nothing, unless every rank that is alive has joined."""
        if len(self._joined) < len(self._live) or not self._live <= self._joined.keys():
            return []
        last = next(rank for rank in reversed(self._joined) if rank in self._live)
        self._joined, self._latest = {}, {}
        return [(member, Joined(last)) for member in self._live]

    def join(self, rank: int) -> list[tuple[int, Message]]:
        """The messages for each rank."""
        first = not self._joined
        self._joined[rank] = None
        if released := self.release():
            return released
        if first:
            return [(member, Join()) for member in self._live]
        return [(rank, Demands(tuple(sorted(self._latest.values(), key=lambda demand: demand.round))))]

    def demand(self, message: Demands) -> list[tuple[int, Message]]:
        if not self._joined:
            return []
        fresh = [d for d in message.demands if d.tensor not in self._latest or d.round > self._latest[d.tensor].round]
        self._latest.update((demand.tensor, demand) for demand in fresh)
        return [(rank, Demands(tuple(fresh))) for rank in self._joined if fresh]
