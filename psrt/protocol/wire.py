"""Control messages to and from msgpack, checked against their annotations."""

import functools
import types
import typing
from collections.abc import Callable, Iterable
from typing import Any

import msgpack

from psrt import errors
from psrt._native import Schema
from psrt.errors import ProtocolError, PsrtError
from psrt.protocol.messages import PROTOCOL_VERSION, Abort, Message, ShrinkingRanks, TensorSpec
from psrt.protocol.pace_messages import Part

MAX_TENSOR_HEADER_BYTES = 1 << 18
MAX_HEADER_BYTES = 32 << 20


class VersionError(ProtocolError):
    """The peer runs a psrt release with another protocol."""


def _schema(annotation: Any, optional: bool = False) -> Schema:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return _schema(arguments[0], optional=True)
    parts = arguments[:1] if origin is tuple else getattr(annotation, "__annotations__", {}).values()
    return Schema(origin or annotation, [_schema(part) for part in parts], optional)


_CODES = {kind: code for code, kind in enumerate(typing.get_args(Message))}
_READERS = {code: _schema(kind).read for kind, code in _CODES.items()}
_read_version, _read_tensor = _schema(int).read, _schema(TensorSpec).read
_MALFORMED = (ValueError, TypeError, KeyError, IndexError, msgpack.UnpackException)
_pack: Callable[[Any], bytes] = functools.partial(msgpack.packb, unicode_errors="backslashreplace")


def pack(message: Message) -> bytes:
    return _pack((PROTOCOL_VERSION, _CODES[type(message)], message))


def unpack(frame: bytes | memoryview) -> Message:
    if len(frame) > MAX_HEADER_BYTES:
        raise ProtocolError(f"a message of {len(frame)} bytes exceeds the limit of {MAX_HEADER_BYTES >> 20} MiB")
    try:
        envelope = msgpack.unpackb(frame, use_list=False)
        if type(envelope) is not tuple:
            raise TypeError(f"expected tuple but got {type(envelope).__name__}")
        if _read_version(envelope[0]) != PROTOCOL_VERSION:
            raise VersionError(
                f"the peer speaks protocol version {envelope[0]} and this process version {PROTOCOL_VERSION}: "
                "install one psrt release on every machine"
            )
        _, code, fields = envelope
        return typing.cast(Message, _READERS[code](fields))
    except _MALFORMED as error:
        raise ProtocolError(f"malformed message ({type(error).__name__}: {str(error)[:200]})") from None


def pack_tensor(tensor: TensorSpec) -> bytes:
    return _pack((*tensor, isinstance(tensor.ranks, ShrinkingRanks)))


def unpack_tensor(packed: bytes) -> TensorSpec:
    if len(packed) > MAX_TENSOR_HEADER_BYTES:
        raise ProtocolError("a tensor's description is too long")
    try:
        *fields, may_shrink = msgpack.unpackb(packed, use_list=False)
        tensor = typing.cast(TensorSpec, _read_tensor(tuple(fields)))
        return tensor._replace(ranks=ShrinkingRanks(tensor.ranks)) if may_shrink else tensor
    except _MALFORMED as error:
        raise ProtocolError(f"malformed tensor description ({str(error)[:200]})") from None


def abort_for(error: Exception) -> Abort:
    return Abort(type(error).__name__, str(error))


def error_from(abort: Abort) -> PsrtError:
    kind = vars(errors).get(abort.error)
    return kind(abort.text) if isinstance(kind, type) and issubclass(kind, PsrtError) else PsrtError(abort.text)


def unpack_parts(parts: Iterable[Part]) -> list[tuple[str, tuple[int, ...], str, int, int, int]]:
    tensors = ((unpack_tensor(part.tensor), part) for part in parts)
    return [(tensor.name, tensor.shape, tensor.codec, part.step, part.first, part.end) for tensor, part in tensors]
