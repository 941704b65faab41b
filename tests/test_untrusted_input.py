import contextlib

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from psrt import ProtocolError, TensorMismatchError
from psrt.compression.layout import Layout
from psrt.protocol import wire
from psrt.protocol.messages import PROTOCOL_VERSION, Barrier, Offer, Push, Register, SharedRegion, TensorSpec
from psrt.protocol.topology import Topology
from psrt.server.folding import run_folds
from psrt.server.state import PushEvent, Reply, ServerState

PUSH = Push(0, (Offer(wire.pack_tensor(TensorSpec("w", "float32", (8,), "mean")), 0, 0, 0, 1, True),), ())


@pytest.mark.parametrize("message", [PUSH, Register("worker", 1, 1, "h", 1, "a", staging=SharedRegion(1, 2, "t"))])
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


def test_a_push_from_another_epoch_is_ignored():
    server = ServerState(Topology([1]), epoch=1)
    assert server.handle(PushEvent(0, PUSH, memoryview(bytes(32)))) == []
    assert len(server.handle(PushEvent(0, PUSH._replace(epoch=1), memoryview(bytes(32))))) == 1


def test_a_sender_that_ignores_its_window_is_refused():
    server, payload = ServerState(Topology([1, 1]), 0), memoryview(bytes(1 << 26))
    tensor = wire.pack_tensor(TensorSpec("w", "float32", (1 << 30,), "mean"))
    with pytest.raises(ProtocolError, match="than any window allows"):
        for first in range(0, 1 << 18, 4096):
            server.handle(PushEvent(0, Push(0, (Offer(tensor, 0, 0, first, first + 4096, True),), ()), payload))


def mostly(sound, *wild):
    return st.sampled_from([sound] * 12 + list(wild))


@st.composite
def pushes(draw):
    tensor = TensorSpec(
        draw(st.sampled_from("ab")),
        draw(mostly("float32", "int8", "nonsense")),
        draw(mostly((9000,), (), (0,), (-1, -9000), (2**62, 2**62), (0, 2**63))),
        draw(mostly("mean", "copy", "")),
        draw(mostly("topk", "none", "rotate:bits=9")),
        draw(mostly((), (0,), (1, 0), (7,), (-1,))),
    )
    first, end = draw(mostly((0, 3), (1, 2), (0, 1), (2, 1), (-1, 1), (0, 2**62)))
    numbers = draw(mostly(0, 1, -1, 2**63)), draw(mostly(0, 1, -1))
    offer = Offer(wire.pack_tensor(tensor), *numbers, first, end, draw(mostly(True, False)))
    length = Layout("float32", (9000,), "mean", "topk").payload_bytes(max(0, min(first, end, 3)), min(end, 3))
    payload = bytes([draw(mostly(0, 255))]) * (length + draw(mostly(0, 1, -length)))
    push, payload = draw(mostly((Push(0, (offer,), ()), payload), *[(Push(0, (), (offer,)), b"")] * 3))
    return PushEvent(draw(st.integers(0, 2)), push, memoryview(payload))


@settings(max_examples=500)
@given(st.lists(pushes(), max_size=8))
def test_no_push_crashes_a_server(events):
    server = ServerState(Topology([2, 1]), 0)
    with contextlib.suppress(ProtocolError, TensorMismatchError):
        for event in events:
            for action in server.handle(event):
                for _, result, payload in run_folds(action) if isinstance(action, Reply) else ():
                    assert sum(span.payload_bytes for span in result.spans) == len(payload)
            assert min(server.held_bytes) >= 0
