"""A server's part in the succession, as a state machine: it collects votes, and with enough of them it schedules."""

from psrt.consensus import snapshot
from psrt.consensus.actions import Action, Event, MessageEvent, PeerLostEvent, Send, TickEvent, Warn
from psrt.consensus.clocks import Clocks
from psrt.consensus.follower import Follower
from psrt.consensus.leader import EXPELLED, Leader
from psrt.consensus.replica import Replica, StandbyCopy
from psrt.protocol.messages import Abort, Message, Register
from psrt.protocol.succession import (
    SAID,
    Canvass,
    Deserted,
    Dismissed,
    Electorates,
    Entry,
    Location,
    Succeeded,
    Vote,
    voter_of,
)


class Candidate:
    """`follower` is this server's own, whose vote arrives like any other."""

    def __init__(self, server: int, host: str, follower: Follower, copy: StandbyCopy, clocks: Clocks) -> None:
        self._server, self._host, self._follower, self._copy, self._clocks = server, host, follower, copy, clocks
        self.leader: Leader | None = None
        self.scheduler = Location("", 0)  # where this server's own is
        self._votes: dict[bytes, Vote] = {}
        self._exited: set[bytes] = set()
        self._term, self._since = 0, 0.0  # of its candidacy
        self._out: list[Action] = []

    def handle(self, event: Event, now: float) -> None:
        if self.leader:
            self.leader.handle(event, now)
        elif isinstance(event, MessageEvent):
            self._receive(event.peer, event.message, now)
        elif isinstance(event, PeerLostEvent):
            self._votes.pop(event.peer, None)
            self._exited.update([event.peer] * (event.has_exited and bool(self._term)))
        elif isinstance(event, TickEvent) and self._term:
            self._out += [Send(member, Canvass(self._term)) for member in self._votes if now < self._deadline]

    def _receive(self, member: bytes, message: Message, now: float) -> None:
        follower = self._follower
        if not isinstance(message, Vote):
            if not (isinstance(message, Succeeded | Abort) or member in self._votes):
                self._out.append(Send(member, self.scheduler._replace(standbys=tuple(follower.electorates.standbys))))
        elif message.electorates.job == follower.electorates.job and message.term > follower.electorates.term:
            self._votes[member] = message
            if follower.candidate:
                return
            is_known = any(voter_of(member) in electorate.voters for electorate in follower.electorates.pending)
            if message.is_certain and is_known and message.electorates.term == follower.electorates.term:
                follower.lose("the scheduler died", now, is_certain=True)
            else:
                follower.say(Deserted(member, message.term))
        elif not follower.candidate:
            follower.say(Deserted(member, 0))
            self._votes[member] = message._replace(term=0)

    def on_dismissal(self, dismissed: Dismissed) -> None:
        if self._votes.pop(dismissed.member, None):
            self._out.append(Send(dismissed.member, EXPELLED))

    def awaited(self) -> dict[bytes, Register]:
        """Those whose votes are missing."""
        accounts = self._copy.replica.accounts if self._term and self._copy.replica else {}
        return {
            m: account.identity for m, account in accounts.items() if m not in self._votes and m not in self._exited
        }

    @property
    def _deadline(self) -> float:
        is_early = any(vote.is_certain for vote in self._votes.values())  # the others have yet to notice
        return self._since + self._clocks.canvass + self._clocks.silence * is_early

    def flush(self, now: float) -> list[Action]:
        if not self.leader:
            self._stand(now)
        actions, self._out = self._out + (self.leader.flush(now) if self.leader else []), []
        if self.leader and self.leader.resigned:
            self.leader = None
        return actions

    def _stand(self, now: float) -> None:
        follower, own = self._follower, self._votes.get(self._follower.member)
        is_chosen = follower.candidate is not None and follower.candidate.server == self._server
        if not (is_chosen and own and self._copy.replica) or (not self._term and own.term != follower.term):
            self._term = 0
            return
        if not self._term:
            self._since, self._exited = now, set()
        known = self._known_votes(self._copy.replica)
        if (term := max(vote.term for vote in known.values())) > self._term:
            self._term = term
            self._out += [Send(member, Canvass(term)) for member in self._votes]
        newest = max((vote.electorates for vote in known.values()), key=lambda each: (each.term, each.version))
        voters = {voter_of(member) for member, vote in known.items() if vote.term == self._term}
        has_won = (
            own.term == self._term == follower.term
            and any(standby.server == self._server for standby in newest.standbys)
            and all(electorate.has_majority(voters) for electorate in newest.pending)
        )
        if has_won:
            first, entries = _longest_log(own, list(known.values()))
            said = {entry.peer for entry in entries if entry.kind == SAID}
            if now >= self._deadline or not (self.awaited().keys() | said) - self._votes.keys() - self._exited:
                self._take_office(self._copy.replica, newest._replace(term=self._term), first, entries, now)

    def _known_votes(self, replica: Replica) -> dict[bytes, Vote]:
        """A stranger's does not count. A recent member may be named only in the entries that came with the others."""
        known = {m: v for m, v in self._votes.items() if m in replica.accounts or m == self._follower.member}
        named = {entry.peer for vote in known.values() for entry in vote.entries}
        return known | {member: vote for member, vote in self._votes.items() if member in named}

    def _take_office(
        self, copy: Replica, electorates: Electorates, first: int, entries: list[Entry], now: float
    ) -> None:
        replica: Replica = snapshot.load(snapshot.dump(copy))
        for entry in entries[replica.index - first :]:
            replica.apply(entry)
        self.leader = Leader(replica, now, self._host, self._server)
        votes, self._votes, self._term = {m: v for m, v in self._votes.items() if v.term}, {}, 0
        self._out.append(Warn(f"server {self._server} has taken over as the scheduler"))
        self.leader.take_office(electorates, first, entries, votes, now)


def _longest_log(own: Vote, votes: list[Vote]) -> tuple[int, list[Entry]]:
    """Of the latest term. It starts at a stable entry, and a standby has all before that."""
    best = max(votes, key=lambda vote: (vote.electorates.term, vote.first + len(vote.entries)))
    kept = own.entries[: max(0, best.first - own.first)]
    return own.first, [*kept, *best.entries[max(0, own.first - best.first) :]]
