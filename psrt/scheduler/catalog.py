"""Which objects exist, which servers hold them, and who waits for them."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

from psrt.consensus.actions import Send
from psrt.errors import ObjectExistsError, ObjectLimitError, ObjectLostError, PeerLostError, ProtocolError, PsrtError
from psrt.protocol.object_messages import (
    MAX_NAME_LENGTH,
    PIECE_BYTES,
    CatalogRequest,
    Claim,
    Commit,
    Delete,
    Drop,
    Find,
    Found,
    Holder,
    Refusal,
    Stored,
)

MAX_OBJECTS = 1 << 18
MAX_AWAITED_NAMES = 1 << 18
_MAX_DIMENSIONS = 64


class ToServer(NamedTuple):
    server: int
    message: Drop


Replies = list[Send | ToServer]


def _next_after(index: int, servers: list[Holder]) -> Holder:
    others = servers[index + 1 :] + servers[:index]
    return min(others, key=lambda other: other.address == servers[index].address)._replace(has_copy=True)


def _without(stored: Stored, gone: set[int]) -> Stored:
    """Copies take the place of the originals that these servers held."""
    holders, copies = list(stored.holders), list(stored.copies)
    for index, copy in enumerate(copies):
        if holders[index].server in gone and stored.is_copied and copy.server >= 0:
            holders[index] = copy
        if copy.server in gone or holders[index] == copy:
            copies[index] = copy._replace(server=-1)
    return stored._replace(holders=tuple(holders), copies=tuple(copies))


class Catalog:
    def __init__(self) -> None:
        self._servers: list[Holder] = []
        self._serial = 0
        self._objects: dict[str, Stored] = {}
        self._ready_order: dict[str, int] = {}
        self._lost: dict[str, str] = {}  # why; a name stays here until it is deleted or put again
        self._writing: dict[bytes, str] = {}  # a client does one thing at a time
        self._early: dict[bytes, Claim] = {}  # until the job has started
        self._finds: dict[bytes, Find] = {}
        self._awaited: dict[str, set[bytes]] = {}
        self._awaited_count = 0

    @property
    def clients(self) -> set[bytes]:
        """Those who wait for an answer, or whose death would leave something to clear up."""
        return {*self._writing, *self._finds, *self._early}

    def handle(self, peer: bytes, request: CatalogRequest) -> Replies:
        """Whatever a client asks, the job goes on."""
        self._stop_waiting(peer)
        try:
            if isinstance(request, Claim):
                return self._claim(peer, request)
            if isinstance(request, Commit):
                return self._commit(peer, request)
            if isinstance(request, Delete):
                return self._delete(peer, request)
            return self._find(peer, request)
        except PsrtError as error:
            return [Send(peer, Refusal(request.number, type(error).__name__, str(error)))]

    def lose_client(self, peer: bytes) -> Replies:
        self._stop_waiting(peer)
        return self._abandon(peer)

    def on_servers(self, servers: Sequence[Holder]) -> Replies:
        gone, self._servers = {old.server for old in self._servers if old not in servers}, list(servers)
        replies: Replies = []
        for name, stored in list(self._objects.items()) if gone else ():
            self._objects[name] = stored = _without(stored, gone)
            if holder := next((holder for holder in stored.holders if holder.server in gone), None):
                replies += self._remove(name)
                self._lost[name] = f"object {name!r} was lost with the server at {holder.address}:{holder.port}"
                replies += self._wake(name)
        return replies + [reply for early in list(self._early.items()) for reply in self.handle(*early)]

    def _claim(self, peer: bytes, claim: Claim) -> Replies:
        name, form = claim.name, claim.form
        if max(map(len, (name, form.kind, form.dtype))) > MAX_NAME_LENGTH or len(form.shape) > _MAX_DIMENSIONS:
            raise ProtocolError("an object's description is too long")
        if name in self._objects and self._writing.get(peer) != name:  # or it asks again, after a dropped connection
            raise ObjectExistsError(f"object {name!r} exists already: delete it first, or use another name")
        if not self._servers:
            self._early[peer] = claim
            return []
        if len(self._objects) + len(self._lost) >= MAX_OBJECTS and name not in self._lost:
            raise ObjectLimitError(f"there are {MAX_OBJECTS} objects already: delete some")
        replies = self._abandon(peer)
        # By size alone, so that the pieces of objects that might be reduced together meet.
        start = zlib.crc32(b"%d" % form.size) % len(self._servers)
        servers, count = self._servers[start:] + self._servers[:start], max(0, -(-form.size // PIECE_BYTES))
        # Each server's copies are with the next that is on another host, or else with the next.
        copies = [_next_after(index, servers) for index in range(min(count, len(servers))) if len(servers) > 1]
        self._lost.pop(name, None)
        stored = self._objects[name] = Stored(
            name, self._next_serial(), form, tuple(servers[:count]), False, tuple(copies)
        )
        self._ready_order[name], self._writing[peer] = stored.key, name
        return [*replies, Send(peer, Found(claim.number, (stored,))), *self._wake(name)]

    def _commit(self, peer: bytes, commit: Commit) -> Replies:
        name, stored = commit.name, self._objects.get(commit.name)
        if name in self._lost:
            raise ObjectLostError(self._lost[name])
        if stored is None or stored.key != commit.key or not (stored.whole or self._writing.get(peer) == name):
            raise PeerLostError(f"object {name!r} was deleted while it was being put")
        if not stored.whole:
            del self._writing[peer]
            self._ready_order[name] = self._next_serial()
        self._objects[name] = stored._replace(whole=True, is_copied=commit.is_copied)
        return [Send(peer, Found(commit.number, ())), *self._wake(name)]

    def _next_serial(self) -> int:
        self._serial += 1
        return self._serial

    def _delete(self, peer: bytes, delete: Delete) -> Replies:
        stored = self._objects.get(delete.name)
        if delete.key is None:
            self._lost.pop(delete.name, None)
        if stored is None or delete.key not in (None, stored.key):
            return [Send(peer, Found(delete.number, ()))]
        return [*self._remove(delete.name), Send(peer, Found(delete.number, (stored,)))]

    def _abandon(self, peer: bytes) -> Replies:
        return self._remove(self._writing[peer]) if peer in self._writing else []

    def _remove(self, name: str) -> Replies:
        stored = self._objects.pop(name)
        del self._ready_order[name]
        if not stored.whole:
            self._writing = {peer: written for peer, written in self._writing.items() if written != name}
        holders = {holder.server for holder in (*stored.holders, *stored.copies)}
        return [ToServer(server.server, Drop(0, stored.key)) for server in self._servers if server.server in holders]

    def _find(self, peer: bytes, find: Find) -> Replies:
        if max(map(len, find.names), default=0) > MAX_NAME_LENGTH or not 0 < find.needed <= len(find.names):
            raise ProtocolError("a request for objects is malformed")
        if answer := self._answer(find):
            return [Send(peer, answer)]
        if self._awaited_count + len(find.names) > MAX_AWAITED_NAMES:
            raise ObjectLimitError(f"clients are waiting for more than {MAX_AWAITED_NAMES} objects")
        self._finds[peer] = find
        self._awaited_count += len(find.names)
        for name in find.names:
            self._awaited.setdefault(name, set()).add(peer)
        return []

    def _answer(self, find: Find) -> Found | Refusal | None:
        ready = [name for name in find.names if name in self._objects and (self._objects[name].whole or not find.whole)]
        lost = [name for name in find.names if name in self._lost]
        if len(find.names) - len(lost) < find.needed:
            return Refusal(find.number, ObjectLostError.__name__, self._lost[lost[0]])
        if len(ready) < find.needed and find.waits:
            return None
        first = sorted(ready, key=self._ready_order.__getitem__)[: find.needed]
        return Found(find.number, tuple(self._objects[name] for name in first))

    def _wake(self, name: str) -> Replies:
        replies: Replies = []
        for peer in sorted(self._awaited.get(name, ())):
            if answer := self._answer(self._finds[peer]):
                self._stop_waiting(peer)
                replies.append(Send(peer, answer))
        return replies

    def _stop_waiting(self, peer: bytes) -> None:
        self._early.pop(peer, None)
        if find := self._finds.pop(peer, None):
            self._awaited_count -= len(find.names)
            for name in set(find.names):
                self._awaited[name].remove(peer)
                if not self._awaited[name]:
                    del self._awaited[name]
