"""The part of the wire contract for objects. An answer carries its request's `number`."""

from typing import NamedTuple

PIECE_BYTES = 1 << 18
MAX_NAME_LENGTH = 1024


class Form(NamedTuple):
    kind: str  # bytes, numpy or torch
    dtype: str
    shape: tuple[int, ...]
    size: int  # in bytes


class Holder(NamedTuple):
    server: int
    address: str
    port: int
    has_copy: bool = False  # and not the original

    def key_of(self, key: int) -> int:
        """A server keeps an object's copied pieces apart from its others."""
        return ~key if self.has_copy else key


class Stored(NamedTuple):
    """Piece i is with holder i, counted round and round, and likewise with the copies."""

    name: str
    key: int  # never used for another object
    form: Form
    holders: tuple[Holder, ...]
    whole: bool  # its writer has finished
    copies: tuple[Holder, ...] = ()  # any whose server is negative has been lost, or has become the holder
    is_copied: bool = False


class Refusal(NamedTuple):
    """From the scheduler or a server."""

    number: int
    error: str  # a class of psrt.errors
    text: str


# Clients and the scheduler


class Claim(NamedTuple):
    number: int
    name: str
    form: Form


class Commit(NamedTuple):
    number: int
    name: str
    key: int
    is_copied: bool = False


class Find(NamedTuple):
    """Answered with the first `needed` of the objects to be ready, once there are as many."""

    number: int
    names: tuple[str, ...]
    needed: int
    whole: bool  # otherwise an object is ready when its writer starts
    waits: bool  # otherwise it is answered at once, and replaces the client's Find that waited


class Delete(NamedTuple):
    number: int
    name: str
    key: int | None  # only if it is still that object


class Alive(NamedTuple):
    """From a client that waits or writes."""


class Found(NamedTuple):
    """Number 0 answers nothing, and is a sign of life."""

    number: int
    objects: tuple[Stored, ...]


# Clients and servers


class Write(NamedTuple):
    number: int
    key: int
    piece: int
    share: int  # the bytes of all pieces that this server gets


class Read(NamedTuple):
    """Answered with the piece of one object, once it is there; or with what `op` makes of those of several."""

    number: int
    keys: tuple[int, ...]
    piece: int
    op: str
    dtype: str


class Drop(NamedTuple):
    """The scheduler sends it too, in case the client dies first."""

    number: int
    key: int


class Done(NamedTuple):
    number: int


class Vanished(NamedTuple):
    """The object has been deleted, or its writer has died."""

    number: int


CatalogRequest = Claim | Commit | Find | Delete
ObjectRequest = Write | Read | Drop
ObjectMessage = CatalogRequest | ObjectRequest | Found | Refusal | Done | Vanished | Alive
