"""Ranks that have run out of batches, and the rounds that they must answer for those that have not."""

from psrt.net.messages import Demand, Demands, Join, Joined, Message


class Joining:
    def __init__(self, size: int) -> None:
        self._size = size
        self._joined: dict[int, None] = {}
        self._latest: dict[bytes, Demand] = {}

    def join(self, rank: int, message: Join) -> list[tuple[int, Message]]:
        """The messages for each rank."""
        first = not self._joined
        self._joined[rank] = None
        if len(self._joined) == self._size:
            self._joined, self._latest = {}, {}
            return [(member, Joined(rank)) for member in range(self._size)]
        if first:
            return [(member, message) for member in range(self._size)]
        return [(rank, Demands(tuple(sorted(self._latest.values(), key=lambda demand: demand.round))))]

    def demand(self, message: Demands) -> list[tuple[int, Message]]:
        if not self._joined:
            return []
        fresh = [d for d in message.demands if d.tensor not in self._latest or d.round > self._latest[d.tensor].round]
        self._latest.update((demand.tensor, demand) for demand in fresh)
        return [(rank, Demands(tuple(fresh))) for rank in self._joined if fresh]
