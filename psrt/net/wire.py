"""Messages to and from msgpack, checked against their annotations."""

import functools
import types
import typing
from collections.abc import Callable
from typing import Any, NamedTuple

import msgpack

from psrt import errors
from psrt.errors import ProtocolError, PsrtError
from psrt.net.messages import PROTOCOL_VERSION, Abort, Message, Tensor

MAX_TENSOR_HEADER_BYTES = 1 << 18
MAX_HEADER_BYTES = 32 << 20
_PRIMITIVES = (int, float, str, bytes, bool)

Reader = Callable[[Any], Any]


class VersionError(ProtocolError):
    """The peer runs a psrt release with another protocol."""


class Location(NamedTuple):
    """A payload's place in the sender's shared memory."""

    offset: int
    length: int


def _expect(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__} but got {type(value).__name__}")
    return value


def _reader(annotation: Any) -> Reader:
    if annotation in _PRIMITIVES:
        return lambda value: _expect(value, annotation)
    origin = typing.get_origin(annotation)
    if origin in (typing.Union, types.UnionType):
        present = _reader(typing.get_args(annotation)[0])
        return lambda value: None if value is None else present(value)
    if origin is tuple:
        item = _reader(typing.get_args(annotation)[0])
        return lambda value: tuple(map(item, _expect(value, tuple)))
    return _record_reader(annotation)


def _record_reader(record: Any) -> Reader:
    kinds = tuple(record.__annotations__.values())
    readers = [_reader(kind) for kind in kinds]
    flat = all(kind in _PRIMITIVES for kind in kinds)

    def read(value: Any) -> Any:
        _expect(value, tuple)
        if flat and tuple(map(type, value)) == kinds:
            return tuple.__new__(record, value)
        return tuple.__new__(record, [field(item) for field, item in zip(readers, value, strict=True)])

    return read


_CODES = {kind: code for code, kind in enumerate(typing.get_args(Message))}
_READERS = {code: _reader(kind) for kind, code in _CODES.items()}
_read_tensor = _reader(Tensor)
_read_location = _reader(Location | None)
_MALFORMED = (ValueError, TypeError, KeyError, IndexError, msgpack.UnpackException)


def _packed(value: Any) -> bytes:
    # The default buffer is large enough to cost a system call on every message.
    packer = msgpack.Packer(buf_size=1024, unicode_errors="backslashreplace")
    return typing.cast(bytes, packer.pack(value))


def pack(message: Message, location: Location | None = None) -> bytes:
    return _packed((PROTOCOL_VERSION, _CODES[type(message)], message, location))


def unpack_with_location(frame: bytes) -> tuple[Message, Location | None]:
    if len(frame) > MAX_HEADER_BYTES:
        raise ProtocolError(f"a message of {len(frame)} bytes exceeds the limit of {MAX_HEADER_BYTES >> 20} MiB")
    try:
        envelope = _expect(msgpack.unpackb(frame, use_list=False), tuple)
        if _expect(envelope[0], int) != PROTOCOL_VERSION:
            raise VersionError(
                f"the peer speaks protocol version {envelope[0]} and this process version {PROTOCOL_VERSION}: "
                "install one psrt release on every machine"
            )
        _, code, fields, location = envelope
        return _READERS[code](fields), _read_location(location)
    except _MALFORMED as error:
        raise ProtocolError(f"malformed message ({type(error).__name__}: {str(error)[:200]})") from None


def unpack(frame: bytes) -> Message:
    return unpack_with_location(frame)[0]


@functools.lru_cache(maxsize=4096)
def pack_tensor(tensor: Tensor) -> bytes:
    return _packed(tensor)


@functools.lru_cache(maxsize=4096)
def unpack_tensor(packed: bytes) -> Tensor:
    if len(packed) > MAX_TENSOR_HEADER_BYTES:
        raise ProtocolError("a tensor's description is too long")
    try:
        return typing.cast(Tensor, _read_tensor(msgpack.unpackb(packed, use_list=False)))
    except _MALFORMED as error:
        raise ProtocolError(f"malformed tensor description ({str(error)[:200]})") from None


def abort_for(error: Exception) -> Abort:
    return Abort(type(error).__name__, str(error))


def error_from(abort: Abort) -> PsrtError:
    kind = vars(errors).get(abort.error)
    return kind(abort.text) if isinstance(kind, type) and issubclass(kind, PsrtError) else PsrtError(abort.text)
