"""What the members last reported, for `psrt status` and the metrics."""

import collections
from collections.abc import Container, Mapping

from psrt.protocol.messages import Register
from psrt.protocol.progress import MemberStatus, Progress, Rates, Status

_REPORTS_KEPT = 20
_MAX_NAME_LENGTH, _MOST_CODECS = 256, 16


class StatusTable:
    def __init__(self, job: str, now: float) -> None:
        self._job, self._started = job, now
        self._reports: dict[bytes, collections.deque[tuple[float, Progress]]] = {}

    def report(self, peer: bytes, progress: Progress, now: float) -> None:
        reports = self._reports.setdefault(peer, collections.deque(maxlen=_REPORTS_KEPT))
        codecs = tuple(
            each._replace(
                codec=each.codec[:_MAX_NAME_LENGTH], growing_residual=each.growing_residual[:_MAX_NAME_LENGTH]
            )
            for each in progress.codecs[:_MOST_CODECS]
        )
        reports.append((now, progress._replace(oldest=progress.oldest[:_MAX_NAME_LENGTH], codecs=codecs)))

    def keep_only(self, peers: Container[bytes]) -> None:
        self._reports = {peer: reports for peer, reports in self._reports.items() if peer in peers}

    def status(
        self, members: Mapping[bytes, Register], ranks: Mapping[bytes, int], epoch: int, missing: str, now: float
    ) -> Status:
        rows = [self._row(peer, member, ranks.get(peer, -1), now) for peer, member in members.items()]
        rows.sort(key=lambda row: (row.role == "server", row.rank, row.machine))
        return Status(self._job, epoch, float(now - self._started), missing, tuple(rows))

    def _row(self, peer: bytes, member: Register, rank: int, now: float) -> MemberStatus:
        reports = self._reports.get(peer) or [(now, Progress())]
        (then, first), (when, last) = reports[0], reports[-1]
        rates = Rates()
        if when > then:
            rates = Rates(*((getattr(last, name) - getattr(first, name)) / (when - then) for name in Rates._fields))
        identity = member.role, rank, member.machine, member.hostname, member.address, member.pid
        return MemberStatus(*identity, float(now - when), last, rates)
