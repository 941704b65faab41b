"""The data protocol's records, written out again from csrc/core/frames.h."""

import enum
import struct
from typing import NamedTuple

from psrt import _native
from psrt.compression.arrays import encoded
from psrt.protocol import wire
from psrt.protocol.messages import PROTOCOL_VERSION
from psrt.worker.registry import layout_for

Kind = enum.IntEnum("Kind", "push result grant stable held needs ping pong report order shared", start=0)

HEAD, PUSH_HEAD, OFFER = struct.Struct("<BBHI"), struct.Struct("<QQII"), struct.Struct("<QqdIIIi")
SPAN, RESULT_HEAD, NEEDS_HEAD = struct.Struct("<QIIII"), struct.Struct("<QQQII"), struct.Struct("<II")
WHOLE, PAIRED = 1 << 30, 1 << 31


class Offer(NamedTuple):
    declaration: bytes
    first: int
    end: int
    payload_bytes: int = -1
    round: int = 0
    step: int = 0
    id: int = 0
    scale: float = -1.0

    def packed(self):
        fields = self.round, self.step, self.scale, self.first, self.end, self.id, self.payload_bytes
        return OFFER.pack(*fields) + text(self.declaration)


def text(data):
    return struct.pack("<I", len(data)) + data


def head(kind, epoch=0, version=PROTOCOL_VERSION):
    return HEAD.pack(0xC1, version, kind, epoch)


def kind_of(header):
    return header[2]


def epoch_of(header):
    return HEAD.unpack_from(header)[3]


def declaration(tensor):
    name, layout = encoded(tensor.name), layout_for(tensor).native
    return _native.Declaration(
        wire.pack_tensor(tensor), name, len(name), b"", tensor.ranks, False, layout, None, None
    ).bytes


def push(pushed=(), announced=(), epoch=0):
    offers = b"".join(offer.packed() for offer in (*pushed, *announced))
    return head(Kind.push, epoch) + PUSH_HEAD.pack(0, 0, len(pushed), len(announced)) + offers


def offers_in(header):
    """Those that are pushed, and those that are announced."""
    *_, pushed, announced = PUSH_HEAD.unpack_from(header, HEAD.size)
    place, offers = HEAD.size + PUSH_HEAD.size, []
    for _ in range(pushed + announced):
        round, step, scale, first, end, id, payload_bytes = OFFER.unpack_from(header, place)
        start = place + OFFER.size + 4
        place = start + struct.unpack_from("<I", header, start - 4)[0]
        offers.append(Offer(bytes(header[start:place]), first, end, payload_bytes, round, step, id, scale))
    return offers[:pushed], offers[pushed:]


def span(first, end, payload_bytes=0, round=0, id=0):
    return SPAN.pack(round, first, end, id, payload_bytes | WHOLE)


def result(number, spans=(), resumes=False):
    return head(Kind.result) + RESULT_HEAD.pack(number, number - 1, 0, len(spans), resumes) + b"".join(spans)


def payload_lengths_in(header):
    """Of a result's spans."""
    return [fields[-1] & ~(WHOLE | PAIRED) for fields in SPAN.iter_unpack(header[HEAD.size + RESULT_HEAD.size :])]
