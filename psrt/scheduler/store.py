"""A small key-value store, in which torch.distributed's other backends rendezvous."""

from psrt.errors import ProtocolError
from psrt.protocol.messages import StoreAnswer, StoreRequest

MAX_STORE_BYTES = 256 << 20
_ENTRY_BYTES = 200  # what a key or a waiting request costs beyond its text


class Store:
    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}
        self._waiting: dict[str, list[tuple[bytes, int]]] = {}
        self._bytes = 0

    def handle(self, peer: bytes, request: StoreRequest) -> list[tuple[bytes, StoreAnswer]]:
        """A `get` is answered once its key exists."""
        number, verb, key, value, expected = request
        old = self._values.get(key)
        if verb == "get" and old is None:
            self._spend(len(key) + _ENTRY_BYTES)
            self._waiting.setdefault(key, []).append((peer, number))
            return []
        new, answer = old, old or b""
        if verb == "set":
            new, answer = value, b""
        elif verb == "add":
            try:
                new = answer = b"%d" % (int(old or 0) + int(value))
            except ValueError:
                raise ProtocolError(f"cannot add to {key!r} in the store: it is not a number") from None
        elif verb == "compare_set":
            new = value if (old or b"") == expected else old
            answer = expected if new is None else new
        elif verb in ("check", "delete"):
            new, answer = (old if verb == "check" else None), b"" if old is None else b"1"
        elif verb != "get":
            raise ProtocolError(f"the store cannot {verb!r}")
        return [(peer, StoreAnswer(number, answer)), *self._write(key, old, new)]

    def _write(self, key: str, old: bytes | None, new: bytes | None) -> list[tuple[bytes, StoreAnswer]]:
        before, after = (0 if value is None else len(key) + len(value) + _ENTRY_BYTES for value in (old, new))
        self._spend(after - before)
        if new is None:
            self._values.pop(key, None)
            return []
        self._values[key] = new
        waiting = self._waiting.pop(key, [])
        self._spend(-len(waiting) * (len(key) + _ENTRY_BYTES))
        return [(peer, StoreAnswer(number, new)) for peer, number in waiting]

    def _spend(self, count: int) -> None:
        self._bytes += count
        if self._bytes > MAX_STORE_BYTES:
            raise ProtocolError(f"torch.distributed's store has outgrown {MAX_STORE_BYTES >> 20} MiB")
