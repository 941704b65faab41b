"""The pieces of objects that one server holds, and the reads that wait for them."""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from psrt.compression.combining import combine
from psrt.errors import ObjectLimitError, ProtocolError, PsrtError
from psrt.protocol.object_messages import PIECE_BYTES, Done, Drop, ObjectRequest, Read, Refusal, Vanished, Write
from psrt.transport.bulk import NO_PAYLOAD

MAX_OBJECTS = 1 << 18
MAX_WAITING_READS = 1 << 16
_REMEMBERED_DROPS = 1 << 16  # how far back a piece that arrives after its object's deletion is recognised


class Answer(NamedTuple):
    peer: bytes
    message: Done | Vanished | Refusal
    payload: memoryview = NO_PAYLOAD


@dataclass(slots=True)
class _Share:
    size: int
    room: int
    pieces: dict[int, bytes] = field(default_factory=dict)


class ObjectStore:
    def __init__(self, limit: int) -> None:
        self.limit, self.used, self._copied = limit, 0, 0  # copies have negative keys, and a limit of their own
        self._shares: dict[int, _Share] = {}
        self._dropped: OrderedDict[int, None] = OrderedDict()
        self._waiting: dict[int, dict[int, list[tuple[bytes, Read]]]] = {}  # by key and piece
        self._waiting_count = 0

    def handle(self, peer: bytes, request: ObjectRequest, payload: memoryview = NO_PAYLOAD) -> list[Answer]:
        """Whatever a client asks, the job goes on."""
        try:
            if isinstance(request, Write):
                return self._write(peer, request, payload)
            if isinstance(request, Drop):
                return [Answer(peer, Done(request.number)), *self.drop(request.key)]
            return self._read(peer, request)
        except PsrtError as error:
            return [Answer(peer, Refusal(request.number, type(error).__name__, str(error)))]

    def drop(self, key: int) -> list[Answer]:
        return self._drop(key) + self._drop(~key)

    def _count(self, key: int, size: int) -> None:
        if key < 0:
            self._copied += size
        else:
            self.used += size

    def _drop(self, key: int) -> list[Answer]:
        if share := self._shares.pop(key, None):
            self._count(key, -share.size)
        self._dropped[key] = None
        if len(self._dropped) > _REMEMBERED_DROPS:
            self._dropped.popitem(last=False)
        reads = [read for reads in self._waiting.pop(key, {}).values() for read in reads]
        self._waiting_count -= len(reads)
        return [Answer(peer, Vanished(read.number)) for peer, read in reads]

    def _write(self, peer: bytes, write: Write, payload: memoryview) -> list[Answer]:
        if write.key in self._dropped:
            return [Answer(peer, Vanished(write.number))]
        share = self._shares.get(write.key) or self._reserve(write)
        if write.piece not in share.pieces:
            # Only an object's last piece is short, which bounds their number too.
            if not 0 < len(payload) <= share.room or len(payload) not in (PIECE_BYTES, share.size % PIECE_BYTES):
                raise ProtocolError("a piece does not fit its object")
            share.pieces[write.piece], share.room = bytes(payload), share.room - len(payload)
        waiting = self._waiting.get(write.key, {})
        reads = waiting.pop(write.piece, [])
        self._waiting_count -= len(reads)
        if not waiting:
            self._waiting.pop(write.key, None)
        return [Answer(peer, Done(write.number)), *(answer for read in reads for answer in self.handle(*read))]

    def _reserve(self, write: Write) -> _Share:
        if write.share <= 0:
            raise ProtocolError("a piece does not fit its object")
        used, what = (self._copied, "copies of objects") if write.key < 0 else (self.used, "objects")
        if used + write.share > self.limit or len(self._shares) >= 2 * MAX_OBJECTS:
            raise ObjectLimitError(
                f"a server has no room for {write.share} more bytes: its {what} take {used} of the "
                f"{self.limit} that PSRT_OBJECT_BYTES allows"
            )
        self._count(write.key, write.share)
        return self._shares.setdefault(write.key, _Share(write.share, write.share))

    def _read(self, peer: bytes, read: Read) -> list[Answer]:
        if not read.keys or any(key in self._dropped for key in read.keys):
            return [Answer(peer, Vanished(read.number))]
        pieces = [self._shares[key].pieces.get(read.piece) if key in self._shares else None for key in read.keys]
        present = [memoryview(piece) for piece in pieces if piece is not None]
        if len(pieces) == 1 and not present:
            if self._waiting_count >= MAX_WAITING_READS:
                raise ObjectLimitError(f"more than {MAX_WAITING_READS} reads are waiting on one server")
            self._waiting_count += 1
            self._waiting.setdefault(read.keys[0], {}).setdefault(read.piece, []).append(
                (peer, read._replace(op="", dtype=""))
            )
            return []
        try:
            if len(present) < len(pieces):
                raise ValueError("some are not whole")
            result = present[0] if len(present) == 1 else combine(read.dtype, read.op, present)
        except ValueError as error:
            raise ProtocolError(f"cannot reduce these objects: {str(error)[:200]}") from None
        return [Answer(peer, Done(read.number), result)]
