"""Which results every receiver has. Until then workers keep them, in case this server dies with some unsent."""

import collections

from psrt.protocol.messages import Result


class Receipts:
    def __init__(self) -> None:
        self._serial = 0
        self._sent: collections.Counter[int] = collections.Counter()  # by rank
        self._unconfirmed: dict[int, collections.deque[int]] = {}  # by rank: serials

    @property
    def stable(self) -> int:
        """Every result with a lower serial has reached all its receivers."""
        return min((serials[0] for serials in self._unconfirmed.values()), default=self._serial)

    def stamp(self, result: Result, ranks: tuple[int, ...]) -> list[Result]:
        """The copy for each rank. Call it in the order of sending."""
        epoch, spans, resumes = result.epoch, result.spans, result.resumes
        serial, stable, copies = self._serial, self.stable, []
        self._serial += 1
        for rank in ranks:
            self._sent[rank] += 1
            self._unconfirmed.setdefault(rank, collections.deque()).append(serial)
            copies.append(Result(epoch, spans, resumes, self._sent[rank], serial, stable))
        return copies

    def confirm(self, rank: int, received: int) -> None:
        serials = self._unconfirmed.get(rank)
        while serials and self._sent[rank] - len(serials) < received:
            serials.popleft()
        if not serials:
            self._unconfirmed.pop(rank, None)
