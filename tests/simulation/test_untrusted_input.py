import contextlib
import random
import struct
from collections import Counter

import data_frames as frames
import msgpack
import numpy as np
import pytest
from data_frames import Kind, Offer, declaration, kind_of, push
from hypothesis import given, settings
from hypothesis import strategies as st
from simulation import Deadlock, Inline, Simulation
from test_simulation import in_place

from psrt import PeerLostError, ProtocolError, TensorMismatchError, _native
from psrt.compression.layout import Layout
from psrt.protocol import wire
from psrt.protocol.messages import PROTOCOL_VERSION, Barrier, Demand, Demands, Register, SharedRegion, TensorSpec
from psrt.server.service import plugin_layout
from psrt.worker.core import Core
from psrt.worker.stats import Meter

EIGHT = TensorSpec("w", "float32", (8,), "mean")
DEMANDS = Demands((Demand(wire.pack_tensor(EIGHT), 0, 0),))
REFUSALS = ProtocolError, TensorMismatchError


@pytest.mark.parametrize("message", [DEMANDS, Register("worker", 1, 1, "h", 1, "a", staging=SharedRegion(1, 2, "t"))])
def test_messages_survive_the_wire_and_damage_to_them_is_refused(message):
    frame = wire.pack(message)
    assert wire.unpack(frame) == message and type(wire.unpack(frame)) is type(message)
    for place in range(len(frame)):
        with pytest.raises(ProtocolError):
            wire.unpack(frame[:place])
        for byte in (0x00, 0x90, 0xA1, 0xC0, 0xC1, 0xDD, 0xFF):
            with contextlib.suppress(ProtocolError):
                wire.pack(wire.unpack(frame[:place] + bytes([byte]) + frame[place + 1 :]))


def test_a_field_of_the_wrong_type_is_refused():
    with pytest.raises(ProtocolError, match="expected int but got str"):
        wire.unpack(wire.pack(Barrier("1")))


def test_another_protocol_version_is_named():
    with pytest.raises(ProtocolError, match=f"version 99 and this process version {PROTOCOL_VERSION}"):
        wire.unpack(msgpack.packb([99, "anything"]))


def new_server(local_sizes, epoch=0, recovering=()):
    server = _native.ServerCore()
    server.begin_epoch(local_sizes, [], epoch, recovering)
    return server


def serve(server, rank, header, payload=b""):
    """The frames that it answers with."""
    server.on_frame(rank, memoryview(header), memoryview(payload))
    for reply in server.take_folds():
        reply.run(plugin_layout)
        server.fold_done(reply)
    server.check()
    answers = [(rank, bytes(header), bytes(payload)) for rank, header, payload in server.drain()]
    for _, header, payload in answers:
        assert kind_of(header) != Kind.result or sum(frames.payload_lengths_in(header)) == len(payload)
    return answers


class Worker:
    """Rank 0 of two, with one tensor submitted."""

    def __init__(self, codec="none", shape=(9000,), tuning=(1, 2)):
        self.native = _native.WorkerCore(_native.StateStore(), (meter := Meter()).counters, 0, [], *tuning)
        self.core = Core(self.native, meter, Inline())
        self.fenced = np.full(np.prod(shape) + 64, 7, np.float32)
        self.fenced[32:-32] = np.arange(len(self.fenced) - 64) % 11 - 5
        self.operation = in_place("w", self.fenced[32:-32].reshape(shape), codec)
        self.core.submit([self.operation])

    def begin_epoch(self, number):
        self.native.begin_epoch(_native.Epoch(number, [1, 1], 0, [1.0], False, []))
        return self.sent()

    def receive(self, header, payload=b""):
        self.native.on_server_frame(0, memoryview(header), memoryview(payload), 1.0)
        return self.sent()

    def sent(self):
        sent, has_news = [], True
        while has_news:
            sent += [(bytes(header), bytes(payload)) for _, _, header, payload in self.native.drain(1.0)]
            has_news = self.native.has_news
            self.core.dispatch()
        self.native.check()
        return sent


def pushing_worker():
    (worker := Worker()).begin_epoch(0)
    assert worker.receive(frames.result(1, resumes=True))
    return worker


def test_another_protocol_version_is_named_in_a_data_frame():
    header = frames.head(Kind.ping, version=99) + bytes(8)
    for receive in (lambda: serve(new_server([1]), 0, header), lambda: pushing_worker().receive(header)):
        with pytest.raises(ProtocolError, match=f"version 99 and this process version {PROTOCOL_VERSION}"):
            receive()


def test_a_push_from_another_epoch_is_ignored():
    server, offers = new_server([1], epoch=1), [Offer(declaration(EIGHT), 0, 1, 32)]
    assert serve(server, 0, push(offers), bytes(32)) == []
    assert len(serve(server, 0, push(offers, epoch=1), bytes(32))) == 1


def test_a_sender_that_ignores_its_window_is_refused():
    server, payload = new_server([1, 1]), bytes(1 << 26)
    tensor = declaration(TensorSpec("w", "float32", (1 << 30,), "mean"))
    with pytest.raises(ProtocolError, match="than any window allows"):
        for first in range(0, 1 << 18, 4096):
            serve(server, 0, push([Offer(tensor, first, first + 4096, len(payload))]), payload)


@pytest.mark.parametrize(
    "changes, payload_bytes, words",
    [
        ({"declaration": b""}, 32, "never declared"),
        ({"declaration": b"short"}, 32, "ends inside a field"),
        ({"declaration": bytes(2 << 20)}, 32, "too long"),
        ({"declaration": declaration(EIGHT._replace(ranks=(0, 7)))}, 32, "not rising ranks"),
        ({"declaration": declaration(EIGHT._replace(ranks=(1,)))}, 32, "out of turn"),
        ({"declaration": declaration(EIGHT._replace(shape=(1 << 30,))), "end": 1 << 18}, 32, "too large"),
        ({"end": 2}, 32, "has no chunks 0 to 2"),
        ({"first": 1}, 32, "has no chunks 1 to 1"),
        ({"scale": float("nan")}, 32, "loss scale"),
        ({"scale": 0.0}, 32, "loss scale"),
        ({"payload_bytes": 28}, 28, "corrupt"),
        ({}, 31, "shorter than its chunks"),
        ({}, 33, "longer than its chunks"),
    ],
)
def test_a_server_says_what_is_wrong_with_a_push(changes, payload_bytes, words):
    offer = Offer(declaration(EIGHT), 0, 1, 32)._replace(**changes)
    with pytest.raises(ProtocolError, match=words):
        serve(new_server([1, 1]), 0, push([offer]), bytes(payload_bytes))


@pytest.mark.parametrize(
    "header, payload_bytes, words",
    [
        (frames.result(2, [frames.span(0, 4, 16384)]), 16384, "has no chunks 0 to 4"),
        (frames.result(2, [frames.span(0, 1, 16384)]), 100, "shorter than its chunks"),
        (frames.result(2, [frames.span(0, 1, 100)]), 100, "corrupt"),
        (frames.result(2, [frames.span(0, 1, 16384)])[:-1], 16384, "ends inside a field"),
        (frames.head(Kind.grant) + struct.pack("<I", 1) + frames.span(2, 1), 0, "has no chunks 2 to 1"),
        (frames.head(Kind.grant) + struct.pack("<I", 2**32 - 1), 0, "ends inside a field"),
        (wire.pack(DEMANDS), 0, "no data frame"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_worker_says_what_is_wrong_with_an_answer(header, payload_bytes, words):
    with pytest.raises(ProtocolError, match=words):
        pushing_worker().receive(header, bytes(payload_bytes))


def test_a_frame_of_a_kind_that_goes_elsewhere_is_refused():
    for kind in {*Kind, 999} - {Kind.push, Kind.held, Kind.needs, Kind.ping}:
        with pytest.raises(ProtocolError, match="unexpected"):
            serve(new_server([1]), 0, frames.head(kind) + bytes(64))
    for kind in {*Kind, 999} - {Kind.result, Kind.grant, Kind.stable, Kind.pong}:
        with pytest.raises(ProtocolError, match="unexpected"):
            pushing_worker().receive(frames.head(kind) + bytes(64))


def mostly(sound, *wild):
    return st.sampled_from([sound] * 12 + list(wild))


# Offsets in a declaration, from csrc/core/tensor_spec.cpp: what no worker's Python would let through.
LENGTH, UP_KEEP, UP_KIND, CHUNK_LENGTH, DTYPE, OP, DECLARATION_HEAD_BYTES = 8, 36, 47, 88, 100, 101, 112
FORGERIES = [
    (LENGTH, struct.pack("<Q", 2**62)), (LENGTH, struct.pack("<q", -9000)), (DTYPE, b"\x04"), (DTYPE, b"\x63"),
    (OP, b"\x05"), (OP, b"\x63"), (UP_KIND, b"\x63"), (UP_KIND, b"\x0e"), (UP_KEEP, bytes(4)), (CHUNK_LENGTH, bytes(4)),
]  # fmt: skip


@st.composite
def pushes(draw):
    tensor = TensorSpec(
        draw(st.sampled_from("ab")),
        "float32",
        draw(mostly((9000,), (), (0,))),
        draw(mostly("mean", "sum")),
        draw(mostly("topk", "none", "rotate", "u8bit")),
        draw(mostly((), (0,), (1, 0), (7,), (-1,))),
    )
    declared, (place, forged) = declaration(tensor), draw(st.sampled_from([(0, b"")] * 30 + FORGERIES))
    declared = draw(mostly(declared[:place] + forged + declared[place + len(forged) :], b""))
    first, end = draw(mostly((0, 3), (1, 2), (0, 1), (2, 1), (2**32 - 1, 1), (0, 2**32 - 1)))
    numbers = draw(mostly(0, 1, 2**63, 2**64 - 1)), draw(mostly(0, 1, -1)), draw(mostly(0, 1, 2**32 - 1))
    length = Layout("float32", (9000,), "mean", "topk").up.most_bytes(min(first, end, 3), min(end, 3))
    payload = bytes([draw(mostly(0, 255))]) * (length + draw(mostly(0, 1, -length)))
    offer = Offer(declared, first, end, draw(mostly(len(payload), -1, 2**31 - 1)), *numbers)
    return draw(st.integers(0, 2)), *draw(mostly((push([offer]), payload), *[(push((), [offer]), b"")] * 3))


@settings(max_examples=500)
@given(st.lists(pushes(), max_size=8))
def test_no_push_crashes_a_server(events):
    server = new_server([2, 1])
    with contextlib.suppress(*REFUSALS):
        for event in events:
            serve(server, *event)
            assert max(map(server.held_bytes, range(3))) < 1 << 30  # it has not wrapped around


def conversation(codec, shape):
    """What a worker hears, and what its server hears, of a round with a grant and a recovery in it."""
    worker, server, heard = Worker(codec, shape), _native.ServerCore(), {"worker": [], "server": []}
    for epoch in (0, 1):
        server.begin_epoch([1, 1], [], epoch, [0, 1])
        waiting = worker.begin_epoch(epoch)
        for side in heard.values():
            side.append(epoch)
        while waiting:
            header, payload = waiting.pop(0)
            for rank in (0, 1):  # the other rank says the same
                heard["server"].append((rank, header, payload))
                for receiver, *answer in serve(server, rank, header, payload):
                    if receiver == 0:
                        heard["worker"].append((0, *answer))
                        waiting += worker.receive(*answer)
    assert worker.operation.done
    # The other rank needs what this one holds.
    needs = frames.head(Kind.needs, 1) + frames.NEEDS_HEAD.pack(0, 1) + frames.span(0, 2) + frames.text(b"w")
    heard["server"][-1] = (1, needs, b"")
    grant = frames.head(Kind.grant) + struct.pack("<I", 1) + frames.span(0, 1)
    heard["worker"][2:2] = [(0, grant, b""), (0, frames.head(Kind.stable) + bytes(8), b"")]
    return heard


def replay(side, events, codec, shape):
    member = Worker(codec, shape) if side == "worker" else _native.ServerCore()
    try:
        for event in events:
            if side == "worker":
                member.begin_epoch(event) if isinstance(event, int) else member.receive(*event[1:])
            else:
                member.begin_epoch([1, 1], [], event, [0, 1]) if isinstance(event, int) else serve(member, *event)
    finally:
        assert side == "server" or ((member.fenced[:32] == 7).all() and (member.fenced[-32:] == 7).all())


def damaged(data, chance):
    place, how = chance.randrange(len(data) or 1), chance.randrange(8)
    if how < 2:
        return data[:place] if how else data + b"\0"
    place %= chance.choice([len(data) or 1, 200])  # lengths and counts come first
    patch = chance.choice([b"\0", b"\1", b"\2", b"\x80", b"\xff", b"\xff" * 4, bytes(4), chance.randbytes(1)])
    return (data[:place] + patch + data[place + len(patch) :])[: len(data)]


CODECS = [
    "none", "fp16", "rotate", "onebit", "signsgd", "topk", "topk:values=4,downlink=union", "randomk", "threshold",
    "sparse", "qsgd", "thc", "u8bit", "sketch", "adaq", "powersgd:rank=2",
]  # fmt: skip


@pytest.mark.parametrize("trials", [100, pytest.param(2000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("side", ["server", "worker"])
@pytest.mark.parametrize("codec", CODECS)
def test_damage_to_real_frames_is_refused_or_harmless(codec, side, trials):
    shape, chance, outcomes = (90, 100), random.Random(trials), Counter()
    events = conversation(codec, shape)[side]
    replay(side, events, codec, shape)
    for _ in range(trials):
        index = chance.choice([index for index, event in enumerate(events) if not isinstance(event, int)])
        rank, header, payload = events[index]
        hits_payload = payload and chance.random() < 0.3
        event = (rank, header, damaged(payload, chance)) if hits_payload else (rank, damaged(header, chance), payload)
        # Damage that both ranks share passes the comparison of their tensors.
        twin = (1 - rank, *events[index][1:])
        changed = [(other[0], *event[1:]) if other == twin and chance.random() < 0.7 else other for other in events]
        changed[index] = event
        try:
            with np.errstate(all="ignore"):
                replay(side, changed, codec, shape)
            outcomes["accepted"] += 1
        except REFUSALS:
            outcomes["refused"] += 1
    assert outcomes["accepted"] and outcomes["refused"]


@pytest.mark.parametrize("side", ["server", "worker"])
def test_a_header_that_is_cut_short_anywhere_is_refused(side):
    events = conversation("none", (90, 100))[side]
    for index, event in enumerate(events):
        for length in range(0 if isinstance(event, int) else len(event[1])):
            with pytest.raises(ProtocolError):
                replay(side, [*events[:index], (event[0], event[1][:length], event[2])], "none", (90, 100))


@pytest.mark.parametrize("codec", CODECS)
def test_no_byte_of_a_declaration_crashes_a_server(codec):
    """Pushes without values pass whatever sizes are declared, so these reach the grants and the folds."""
    sound = declaration(TensorSpec("w", "float32", (90, 100), "mean", codec))
    for place in range(8, DECLARATION_HEAD_BYTES):
        for byte in (0, 1, 3, 14, 0x7F, 0xFF):
            server, forged = new_server([1, 1]), sound[:place] + bytes([byte]) + sound[place + 1 :]
            with contextlib.suppress(ProtocolError, PeerLostError):  # the latter for a residual beyond its memory
                for rank in (0, 1):
                    serve(server, rank, push([Offer(forged, rank, rank + 1)], [Offer(forged, 0, 2)]))
                serve(server, 1, push([Offer(forged, 0, 1)]))


def test_damage_to_the_frames_within_a_machine_is_refused_or_harmless():
    class Damaging(Simulation):
        def post_in_order(self, connection, receiver, function, argument):
            if isinstance(argument, bytes) and self.random.random() < 0.3:
                argument = damaged(argument, self.random)
            super().post_in_order(connection, receiver, function, argument)

    def script(_):
        yield from (operation := in_place("w", np.ones(70_000, np.float32)), [operation])

    for seed in range(300):
        # A rank that is told of another tensor waits, as it would for a rank that is late.
        with contextlib.suppress(*REFUSALS, Deadlock):
            Damaging([2], [1.0], lambda rank: (1 << 20, 4), seed).run(map(script, range(2)))
