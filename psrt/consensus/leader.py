"""The scheduler in office, as a state machine: it logs every input, so that a successor can carry on.

An answer leaves at once if the entries that led to it can go along, and otherwise once every standby has them.
A change of members, and a verdict of death, also wait until no other scheduler can have been elected.
"""

import collections
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from psrt.consensus import snapshot
from psrt.consensus.actions import Action, Event, Exit, Member, MessageEvent, PeerLostEvent, Send, TickEvent, Warn
from psrt.consensus.electorate import Mandate, choose_standbys, electorate_of
from psrt.consensus.replica import Replica
from psrt.errors import PsrtError
from psrt.protocol import wire
from psrt.protocol.messages import Abort, Goodbye, Message, Register, Roster, is_counted
from psrt.protocol.object_messages import Find
from psrt.protocol.succession import (
    ASKED,
    CONFIRMED,
    LOST,
    SAID,
    TICKED,
    Deserted,
    Dismissed,
    Elected,
    Electorates,
    Entry,
    Locate,
    Location,
    Log,
    Logged,
    Resigned,
    Snapshot,
    Succeeded,
    Vote,
    voter_of,
)

EXPELLED = Abort("PeerLostError", "the scheduler took this process for dead, and the job went on without it")
_MOST_CARRIED_BYTES, _ENTRY_BYTES = 4096, 32
_PIECE_BYTES = 1 << 16  # a heartbeat may be queued behind one
_TRIM_SECONDS = 1.0


@dataclass
class _Peer:
    """What it has of this scheduler's log."""

    sent: int
    logged: int = 0
    told: tuple[int, int] = (0, 0)  # the stable entries, and its settled messages
    was_asked: bool = False
    copy_from: int | None = None  # where its snapshot was taken
    has_copy: bool = False


class _Held(NamedTuple):
    action: Action
    end: int  # it follows from the entries below this
    version: int  # it needs a later proposal to be confirmed, unless this is negative


class Leader:
    """Give it events, and then `flush`. Once it has `resigned`, the reason, it does nothing more."""

    def __init__(self, replica: Replica, now: float, host: str = "", server: int = -1) -> None:
        self.replica, self._offset, self._place = replica, replica.now - now, (host, server)
        self._mandate = Mandate(Electorates(replica.state.members.job))
        self._stable, self._entries = replica.index, list[Entry]()
        self._peers: dict[bytes, _Peer] = {}
        self._suspects: dict[bytes, int] = {}  # each with the version at which it fell silent
        self._held: collections.deque[_Held] = collections.deque()
        self._out: list[Action] = []
        self._standbys: list[Member] = []
        self._copying: dict[bytes, _Peer] = {}
        self._chosen_for: object = None
        self._needs_proposal, self._next_trim, self._has_ended = False, 0.0, False
        self.resigned = ""

    def take_office(
        self, electorates: Electorates, first: int, entries: list[Entry], votes: Mapping[bytes, Vote], now: float
    ) -> None:
        """The replica has applied the entries. Whoever has not voted is dead."""
        replica, self._mandate = self.replica, Mandate(electorates)
        self._stable, self._entries, self._needs_proposal = first, entries, True
        for member, vote in votes.items():
            account = replica.accounts.get(member)
            if vote.delivered > (account.confirmed + len(account.outbox) if account else 0):
                self._out.append(Send(member, EXPELLED))
                continue
            peer = self._peers[member] = _Peer(first)
            if voter_of(member) in electorates.electable:
                self._copying[member], peer.copy_from, peer.has_copy = peer, first, True
            self._hold(
                Send(member, m) for m in (account.outbox[vote.delivered - account.confirmed :] if account else ())
            )
        self._hold([Exit(None)] * replica.is_over)
        for member in [*replica.state.clients, *(member for member in replica.accounts if member not in self._peers)]:
            self._log(LOST, member, now)
        for member, peer in () if self._has_ended else self._peers.items():
            account, peer.sent = replica.accounts.get(member), replica.index
            log = Log(first, tuple(self._entries), first, wants_answer=True)
            self._out.append(Send(member, Elected(electorates, log, account.received if account else 0)))

    def clock(self, now: float) -> float:
        """The job's, which runs on from one scheduler to the next."""
        return float(now + self._offset)

    @property
    def members(self) -> list[bytes]:
        return list(self._peers)

    def handle(self, event: Event, now: float) -> None:
        if self.resigned or self._has_ended:
            return
        if isinstance(event, MessageEvent):
            self._receive(event.peer, event.message, now)
        elif isinstance(event, PeerLostEvent):
            self._suspect(event, now)
        elif self.replica.state.awaits_time:
            self._log(TICKED, b"", now)
        else:
            self._observe(event, now)
        if isinstance(event, TickEvent) and now >= self._next_trim:
            self._next_trim = now + _TRIM_SECONDS
            self._trim_logs()

    def _receive(self, member: bytes, message: Message, now: float) -> None:
        state, is_member = self.replica.state, member in self._peers
        if isinstance(message, Logged):
            self._on_logged(member, message, now)
        elif isinstance(message, Vote):
            self._on_late_vote(member, message)
        elif isinstance(message, Deserted) and is_member:
            if not state.knows(message.member):
                self._out.append(Send(member, Dismissed(message.member)))
            self._on_desertion(message.member, message.term)
        elif isinstance(message, Locate):
            self._out.append(Send(member, Location("", 0, tuple(self._mandate.electorates.standbys))))
        elif isinstance(message, Succeeded):
            pass  # from this server itself, or from another job
        elif isinstance(message, Register):
            self._peers.setdefault(member, _Peer(self._stable))
            self._out += [Send(member, self._mandate.electorates)] * bool(self._standbys)
            self._log(SAID, member, now, message)
        elif is_member and member in self.replica.accounts and is_counted(message):
            if isinstance(message, Abort):
                self._mandate.see_end_of(member)
            self._log(SAID, member, now, message)
        elif is_member and not state.knows(member):
            pass  # it has been dismissed, and has yet to hear of it
        elif isinstance(message, Find):  # a client asks a successor again
            self._hold(state.handle(MessageEvent(member, message), self.clock(now)))
        elif state.is_changed_by(member, message):
            self._log(ASKED, member, now, message)
        else:
            self._observe(MessageEvent(member, message), now)

    def _observe(self, event: Event, now: float) -> None:
        """For what no successor needs to know."""
        actions = self.replica.state.handle(event, self.clock(now))
        if not self._ends(actions):
            self._out += actions

    def _log(self, kind: int, member: bytes, now: float, message: Message | None = None, confirmed: int = 0) -> None:
        entry = Entry(kind, member, b"" if message is None else wire.pack(message), self.clock(now), confirmed)
        self._entries.append(entry)
        if not self._has_ended and not self._ends(actions := self.replica.apply(entry, message)):
            self._hold(actions)

    def _ends(self, actions: list[Action]) -> bool:
        if actions and isinstance(last := actions[-1], Exit) and last.error:
            self._out += [a for a in actions[:-1] if not (isinstance(a, Send) and a.peer in self._peers)]
            self.fail(last.error)
        return self._has_ended

    def fail(self, error: PsrtError) -> None:
        """Ends the job at once."""
        self._out += [*(Send(member, wire.abort_for(error)) for member in self._peers), Exit(error)]
        self._has_ended = True

    def _hold(self, actions: Iterable[Action]) -> None:
        for action in actions:
            changes_members = isinstance(action, Send) and isinstance(action.message, Roster | Goodbye | Abort)
            version = self._mandate.electorates.version if changes_members or isinstance(action, Exit) else -1
            self._needs_proposal |= version >= 0
            self._held.append(_Held(action, self.replica.index, version))

    def _on_logged(self, member: bytes, logged: Logged, now: float) -> None:
        if peer := self._peers.get(member):
            peer.logged, peer.was_asked = min(logged.end, peer.sent), False
            peer.has_copy = logged.has_copy and peer.copy_from is not None
            self._mandate.acknowledge(member, logged.version)
            account = self.replica.accounts.get(member)
            if account and account.confirmed < logged.delivered <= account.confirmed + len(account.outbox):
                self._log(CONFIRMED, member, now, confirmed=logged.delivered)

    def _on_late_vote(self, member: bytes, vote: Vote) -> None:
        if member in self._peers and vote.term <= self._mandate.electorates.term:
            return  # it crossed the result
        self._on_desertion(member, vote.term)
        if not self.resigned:
            self._out.append(Send(member, EXPELLED))

    def _on_desertion(self, member: bytes, term: int) -> None:
        """It cannot come back, so the job keeps it only if all the others follow it."""
        if term > self._mandate.electorates.term and (deserter := self.replica.state.members.by_peer.get(member)):
            self.resign(f"the scheduler has handed over, since {deserter} had lost contact with it")

    def resign(self, reason: str) -> None:
        if not (self.resigned or self._has_ended):
            self.resigned = reason
            self._out += [Send(member, Resigned(reason)) for member in self._peers]

    def _suspect(self, event: PeerLostEvent, now: float) -> None:
        member = event.peer
        if self._peers.pop(member, None) is None:
            return self._log(LOST, member, now) if member in self.replica.state.clients else None
        if event.has_exited:
            self._mandate.see_end_of(member)
        self._suspects[member], self._needs_proposal = self._mandate.electorates.version, True
        self._resign_if_outvoted()

    def _resign_if_outvoted(self) -> None:
        if self._mandate.could_be_outvoted(self._peers):
            self.resign("the scheduler has lost contact with most of the job's workers and servers")

    def _trim_logs(self) -> None:
        """Tells members to drop the log entries that all standbys hold."""
        unstable = collections.Counter(entry.peer for entry in self._entries if entry.kind == SAID)
        for member, peer in self._peers.items():
            if (account := self.replica.accounts.get(member)) and not peer.was_asked:
                told = min(self._stable, peer.sent), account.received - unstable[member]
                if account.outbox or told != peer.told:
                    peer.told, peer.was_asked = told, True
                    self._out.append(Send(member, Log(peer.sent, (), *told, wants_answer=True)))
        self._stream_to_standbys()

    def _stream_to_standbys(self) -> None:
        for member, peer in self._copying.items():
            if member in self._peers and peer.sent < self.replica.index:
                self._send_entries(member, peer, self.replica.index, wants_answer=True)

    def _send_entries(self, member: bytes, peer: _Peer, end: int, wants_answer: bool) -> None:
        first, peer.sent = max(peer.sent, self._stable), end
        pieces, size = [list[Entry]()], 0
        for entry in self._entries[first - self._stable : end - self._stable]:
            if size + len(entry.frame) > _PIECE_BYTES and size:
                pieces, size = [*pieces, []], 0
            pieces[-1].append(entry)
            size += len(entry.frame) + _ENTRY_BYTES
        for piece in pieces:
            self._out.append(Send(member, Log(first, tuple(piece), self._stable, wants_answer=wants_answer)))
            first += len(piece)

    def flush(self, now: float) -> list[Action]:
        while not (self.resigned or self._has_ended):
            self._choose_standbys()
            self._stabilise()
            if not self._renew_mandate(now):
                self._release()
                break
        actions, self._out = self._out, []
        return actions

    def _choose_standbys(self) -> None:
        members = self.replica.state.members
        if self._chosen_for == (members.epoch, len(members.by_peer)):
            return
        self._chosen_for = members.epoch, len(members.by_peer)
        self._standbys, packed = choose_standbys(members, self._copying, *self._place), b""
        self._needs_proposal |= bool(self._standbys)
        for member in (standby.peer for standby in self._standbys if standby.peer not in self._copying):
            if peer := self._peers.get(member):
                self._copying[member], peer.copy_from = peer, self.replica.index
                self._send_entries(member, peer, self.replica.index, wants_answer=False)
                packed = packed or snapshot.dump(self.replica)
                for start in range(0, len(packed), _PIECE_BYTES):
                    end = start + _PIECE_BYTES
                    self._out.append(Send(member, Snapshot(packed[start:end], end >= len(packed))))

    def _stabilise(self) -> None:
        """A standby that has died counts until it can no longer be elected."""
        electable = self._mandate.electorates.electable
        holders = {
            voter: peer.logged
            for member, peer in self._copying.items()
            if (voter := voter_of(member)) in electable or self._is_chosen(member)
        }
        stable = min(holders.values(), default=self.replica.index) if electable <= holders.keys() else 0
        if stable > self._stable:
            del self._entries[: stable - self._stable]
            self._stable = stable

    def _is_chosen(self, member: bytes) -> bool:
        return member in self._peers and any(standby.peer == member for standby in self._standbys)

    def _ready_standbys(self) -> list[Member]:
        peers = ((standby, self._peers.get(standby.peer)) for standby in self._standbys)
        return [standby for standby, peer in peers if peer and peer.has_copy and (peer.copy_from or 0) <= self._stable]

    def _renew_mandate(self, now: float) -> bool:
        """False once there is nothing to do but wait."""
        mandate, before = self._mandate, self._mandate.electorates
        if mandate.confirm():
            for member in [member for member, version in self._suspects.items() if version < mandate.confirmed]:
                del self._suspects[member]
                self._log(LOST, member, now)
            electable = {standby.voter for standby in mandate.electorates.standbys}
            self._copying = {m: p for m, p in self._copying.items() if self._is_chosen(m) or voter_of(m) in electable}
        elif mandate.proposed > mandate.confirmed:
            return False
        elif self._needs_proposal or len(self._ready_standbys()) > len(before.standbys):
            electorate, self._needs_proposal = electorate_of(self.replica.state.members, self._ready_standbys()), False
            if self.replica.is_over and before.pending:  # its members have yet to hear so
                electorate = electorate._replace(voters=before.pending[-1].voters)
            mandate.propose(electorate)
            self._resign_if_outvoted()
        else:
            return False
        pending = before.pending + mandate.electorates.pending
        if mandate.electorates is not before and any(each.standbys for each in pending) and not self._has_ended:
            self._out += [Send(member, mandate.electorates) for member in self._peers]
        return True

    def _release(self) -> None:
        while self._held:
            action, index, version = self._held[0]
            if version >= self._mandate.confirmed:
                break
            if index > self._stable and not (version < 0 and self._carries_entries(action, index)):
                break
            self._held.popleft()
            self._out.append(action)
            self._has_ended |= isinstance(action, Exit)
        is_awaited = self._held or any(not peer.has_copy for peer in self._copying.values())
        if is_awaited or len(self._ready_standbys()) < len(self._standbys):
            self._stream_to_standbys()

    def _carries_entries(self, action: Action, end: int) -> bool:
        """A member that has them passes them on with its vote."""
        if isinstance(action, Warn):
            return True
        if not isinstance(action, Send) or action.peer not in self._peers:
            return False
        peer, size = self._peers[action.peer], 0
        for index in range(max(peer.sent, self._stable), end):
            if (size := size + len(self._entries[index - self._stable].frame) + _ENTRY_BYTES) > _MOST_CARRIED_BYTES:
                return False
        if peer.sent < end:
            self._send_entries(action.peer, peer, end, wants_answer=action.peer in self._copying)
        return True
