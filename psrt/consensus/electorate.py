"""Who may elect a successor, and whether they can still be said to follow this scheduler."""

from collections import Counter
from collections.abc import Iterable

from psrt.consensus.actions import Member, Members
from psrt.protocol.succession import Electorate, Electorates, Standby, voter_of

_STANDBYS = 3


def choose_standbys(members: Members, present: Iterable[bytes], host: str, server: int) -> list[Member]:
    """On as many hosts as can be. Those that would die with the scheduler, at `host` or in `server`, come last."""
    kept, on_host, ranked = set(present), Counter[str](), []
    for member in sorted(members.servers, key=lambda member: member.peer not in kept):
        ranked.append((member.peer not in kept, on_host[member.identity.host], member.identity.host == host, member))
        on_host[member.identity.host] += 1
    chosen = [member for *_, member in sorted(ranked, key=lambda entry: entry[:3])[:_STANDBYS]]
    return sorted(chosen, key=lambda member: (member.number == server, member.identity.host == host))


def electorate_of(members: Members, standbys: Iterable[Member]) -> Electorate:
    voting = (peer for peer, member in members.by_peer.items() if not member.identity.local_rank)
    return Electorate(
        tuple(Standby(s.number, voter_of(s.peer), s.identity.address, s.identity.port) for s in standbys),
        tuple(sorted(map(voter_of, voting))),
    )


class Mandate:
    """A proposal is confirmed once those who have not acknowledged it are too few to have elected another scheduler.

    So a successor needs a majority, and the scheduler in office wins a tie.
    """

    def __init__(self, electorates: Electorates) -> None:
        self.electorates = electorates
        self.proposed = self.confirmed = 0  # versions. Nothing is proposed while they are equal
        self._silent: set[int] = set()
        self._gone: set[int] = set()  # they ended while they followed this scheduler, so they never voted

    def _voters(self) -> set[int]:
        return {voter for electorate in self.electorates.pending for voter in electorate.voters}

    def _change(self, pending: tuple[Electorate, ...]) -> None:
        self.electorates = self.electorates._replace(version=self.electorates.version + 1, pending=pending)

    def propose(self, electorate: Electorate) -> None:
        pending = self.electorates.pending
        self._change(pending if pending[-1:] == (electorate,) else (*pending, electorate))
        self.proposed, self._silent = self.electorates.version, self._voters()

    def acknowledge(self, member: bytes, version: int) -> None:
        if version >= self.proposed > self.confirmed:
            self._silent.discard(voter_of(member))

    def see_end_of(self, member: bytes) -> None:
        self._gone |= {voter_of(member)} & self._voters()

    def could_elect(self, voters: set[int]) -> bool:
        return any(electorate.could_elect(voters - self._gone) for electorate in self.electorates.pending)

    def could_be_outvoted(self, following: Iterable[bytes]) -> bool:
        return self.could_elect(self._voters().difference(map(voter_of, following)))

    def confirm(self) -> bool:
        """Whether the proposal has been confirmed just now."""
        if self.proposed == self.confirmed or self.could_elect(self._silent):
            return False
        self.confirmed = self.proposed
        if len(self.electorates.pending) > 1:
            self._change(self.electorates.pending[-1:])
        self._gone &= self._voters()
        return True
