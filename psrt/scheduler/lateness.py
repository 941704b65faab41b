"""Works out whom a stalled worker is waiting for."""

from psrt.errors import PeerTimeoutError
from psrt.log import listing
from psrt.protocol.messages import BY_ENGINE, BY_PACE, Leave, Stall
from psrt.sync.quorums import WARN_SECONDS

_REPORT_LIFETIME_SECONDS = 5.0


def _subject(stall: Stall) -> str:
    return f"{stall.name!r} ({stall.label})" if stall.label else repr(stall.name)


class Lateness:
    def __init__(self, live: set[int]) -> None:
        self._live = live
        self._reports: dict[int, tuple[float, set[tuple[str, int]]]] = {}
        self._leavers: dict[int, tuple[str, dict[str, int], bool]] = {}
        self._warned: dict[int, float] = {}

    def leave(self, rank: int, who: str, message: Leave) -> None:
        self._leavers[rank] = who, {entry.name: entry.rounds for entry in message.submitted}, message.lingers

    def awaited_leaver(self, rank: int, stalls: tuple[Stall, ...]) -> tuple[int, str] | None:
        """A rank that has left without submitting what this one awaits, and the words for it."""
        for leaver, (who, rounds, lingers) in self._leavers.items():
            for stall in stalls if leaver in self._live else ():
                needs_script = stall.origin != BY_ENGINE and not (lingers and stall.origin == BY_PACE)
                takes_part = needs_script and (not stall.ranks or leaver in stall.ranks)
                if takes_part and rounds.get(stall.name, 0) <= stall.round:
                    return leaver, f"{who} finished without submitting {_subject(stall)}, which rank {rank} awaits"
        return None

    def report(self, rank: int, stalls: tuple[Stall, ...], now: float) -> str | None:
        """Returns a warning that is due. Raises if the wait has gone on too long."""
        self._reports[rank] = now, {(stall.name, stall.round) for stall in stalls}
        for stall in stalls:
            if stall.seconds >= stall.limit:
                raise PeerTimeoutError(f"{self._explain(rank, stall, now)}; the timeout is {stall.limit:g} s")
        oldest = max(stalls, key=lambda stall: stall.seconds, default=None)
        if oldest and oldest.seconds >= WARN_SECONDS and now >= self._warned.get(rank, now):
            self._warned[rank] = now + WARN_SECONDS
            return self._explain(rank, oldest, now)
        return None

    def _explain(self, rank: int, stall: Stall, now: float) -> str:
        def waits_too(other: int) -> bool:
            when, rounds = self._reports.get(other, (now, set()))
            return now - when < _REPORT_LIFETIME_SECONDS and (stall.name, stall.round) in rounds

        late = [other for other in stall.ranks or self._live if other in self._live and not waits_too(other)]
        waited = f"rank {rank} has waited {stall.seconds:.0f} s"
        if late:
            task = "call step() or finish(), for" if stall.origin == BY_PACE else "submit"
            return f"{waited} for {listing('rank', late)} to {task} {_subject(stall)}"
        source = f" from {listing('server', stall.servers)}" if stall.servers else ""
        return f"{waited} for the result of {_subject(stall)}{source}, though every rank has submitted it"
