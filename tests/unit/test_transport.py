"""The bulk path's two implementations, against each other and against raw TCP."""

import contextlib
import random
import socket
import struct
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from processes import run

from psrt import _native
from psrt.config import Config
from psrt.errors import ProtocolError
from psrt.transport import addresses, bulk, dealers, interfaces, sockets
from psrt.transport.shared_memory import OwnedRegion, open_region

DIRECT, LIBZMQ = Config(server_io_threads=2), Config(io_threads=1)
GREETING = (b"\xff" + bytes(8) + b"\x7f\3\0NULL").ljust(64, b"\0")
READY = b"\5READY\x0bSocket-Type\0\0\0\6DEALER\x08Identity\0\0\0\3raw"
HANDSHAKE = GREETING + bytes([4, len(READY)]) + READY
LENGTHS = (0, 1, 255, 256, 4087, 4096, 4097, 70_000, 5_000_000)
NAME = b"the server"
SHARED_FRAME = 10  # FrameKind::shared

either_router = pytest.mark.parametrize("ends", [DIRECT, LIBZMQ], ids=["direct", "libzmq"], indirect=True)


class Ends:
    """A server's sockets and a worker's. Their messages are no data frames, so all come out to Python."""

    def __init__(self, config, cleanup):
        self.context, self.cleanup = sockets.new_context(config), cleanup
        cleanup.callback(self.context.term)
        listener = socket.create_server(("127.0.0.1", 0))
        self.address = listener.getsockname()
        self.server = _native.ServerIo(0, bulk.server_settings(config), 1, False)
        if router := bulk.serve_on(listener, self.server.sockets, self.context, config):
            cleanup.callback(router.close)
        cleanup.callback(self.server.stop)
        core = _native.WorkerCore(_native.StateStore(), _native.Counters())
        self.worker = _native.WorkerIo(core, bulk.worker_settings(config))
        cleanup.callback(self.worker.stop)
        self.dealer, self.at_router, self.at_dealer, self.mended = None, [], [], False

    def dial(self, config):
        self.dealer = dealers.dial(
            self.worker.sockets, self.context, config, NAME, sockets.tcp_endpoint(*self.address), "the server"
        )
        self.cleanup.callback(self.dealer.close)
        return self.dealer

    def raw(self):
        tcp = self.cleanup.enter_context(socket.create_connection(self.address))
        tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return tcp

    def send(self, header, payload=b""):
        self.worker.sockets.send(NAME, header, payload)

    def until(self, condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.002)
            self.mended |= bool(self.dealer and self.dealer.look())
            self.at_router += self.server.sockets.take_messages()
            self.at_dealer += self.worker.sockets.take_messages()

    def round_trip(self, header):
        """Returns the server's name for the dealer."""
        self.send(header)
        self.until(lambda: self.at_router)
        peer, *frames = self.at_router.pop()
        self.server.sockets.send(peer, *frames)
        self.until(lambda: self.at_dealer)
        assert self.at_dealer.pop() == (NAME, header, b"") and not self.at_router and not self.at_dealer
        return peer


@pytest.fixture
def ends(request):
    with contextlib.ExitStack() as cleanup:
        yield Ends(getattr(request, "param", DIRECT), cleanup)


def framed(frames):
    prefixes = [
        bytes([more | 2]) + len(frame).to_bytes(8, "big") if len(frame) > 255 else bytes([more, len(frame)])
        for frame, more in zip(frames, [1] * (len(frames) - 1) + [0], strict=True)
    ]
    return b"".join(prefix + frame for prefix, frame in zip(prefixes, frames, strict=True))


def copied(messages):
    return [tuple(map(bytes, message)) for message in messages]


def hung_up(tcp):
    try:
        return not tcp.recv(4096, socket.MSG_DONTWAIT)
    except BlockingIOError:
        return False
    except ConnectionError:
        return True


@either_router
@pytest.mark.parametrize("config", [DIRECT, LIBZMQ], ids=["direct", "libzmq"])
def test_either_dealer_talks_to_either_router(ends, config):
    draw = random.Random(0)
    ends.dial(config)
    messages = [(b"header %d" % length, draw.randbytes(length)) for length in LENGTHS * 3] + [(b"alone", b"")] * 200
    for frames in messages:
        ends.send(*frames)
    ends.until(lambda: len(ends.at_router) == len(messages))
    ends.server.sockets.send(b"nobody", b"dropped", b"")
    for message in ends.at_router:
        ends.server.sockets.send(*message)
    ends.until(lambda: len(ends.at_dealer) == len(messages))
    assert copied(ends.at_dealer) == [(NAME, *frames) for frames in messages] and not ends.mended


@pytest.mark.parametrize("most", [1, 7, 5000])
def test_frames_may_be_cut_anywhere(ends, most):
    draw, tcp = random.Random(most), ends.raw()
    messages = [(draw.randbytes(3), draw.randbytes(length)) for length in LENGTHS if length <= 300 * most]
    rest = HANDSHAKE + b"".join(map(framed, messages))
    while rest:
        rest = rest[tcp.send(rest[: draw.randint(1, most)]) :]
        time.sleep(0.0002)  # so that each piece is read on its own
    ends.until(lambda: len(ends.at_router) == len(messages))
    assert copied(ends.at_router) == [(b"raw", *frames) for frames in messages]


@pytest.mark.parametrize(
    "sent",
    [
        b"GET / HTTP/1.1\r\n".ljust(200),
        HANDSHAKE.replace(b"NULL\0", b"PLAIN") + framed([b"x"]),
        GREETING + framed([b"a message before READY"]),
        HANDSHAKE + b"\2" + (sockets.MAX_FRAME_BYTES + 1).to_bytes(8, "big"),
        HANDSHAKE + b"\2" + b"\xff" * 8,
        HANDSHAKE + framed([b"x"] * 100),
    ],
    ids=["http", "mechanism", "no ready", "too long", "longest", "too many frames"],
)
def test_a_peer_that_breaks_the_framing_is_dropped_and_others_go_on(ends, sent):
    tcp = ends.raw()
    ends.dial(DIRECT)
    tcp.sendall(sent)
    ends.until(lambda: hung_up(tcp))
    ends.round_trip(b"sound")
    assert not ends.mended


def test_a_peer_that_dials_again_replaces_its_connection(ends):
    old, new = ends.raw(), ends.raw()
    old.sendall(HANDSHAKE + framed([b"first"]) + framed([bytes(9000)])[:5000])
    ends.until(lambda: ends.at_router)
    new.sendall(HANDSHAKE + framed([b"second"]))
    ends.until(lambda: hung_up(old) and len(ends.at_router) > 1)
    assert ends.at_router == [(b"raw", b"first", b""), (b"raw", b"second", b"")]
    ends.server.sockets.send(b"raw", b"answer", b"")
    ends.until(lambda: new.recv(4096, socket.MSG_PEEK).endswith(framed([b"answer"])))


def test_a_dealer_mends_its_connection_and_keeps_its_identity(ends):
    ends.dial(DIRECT)
    peer = ends.round_trip(b"before")
    ends.server.sockets.forget(peer)
    ends.until(lambda: ends.mended)
    assert ends.round_trip(b"after") == peer


@either_router
def test_a_stranger_that_floods_is_paused_and_goes_on_afterwards(ends):
    tcp, payload = ends.raw(), bytes(8192)
    tcp.sendall(GREETING)
    tcp.recv(len(GREETING) + 1, socket.MSG_WAITALL)  # libzmq takes no message before it has sent its READY
    tcp.sendall(HANDSHAKE[len(GREETING) :])
    tcp.settimeout(0.3)
    count, rest = 0, b""
    while True:
        assert count * len(payload) < 100 << 20, "the server reads without bound"
        if not rest:
            count, rest = count + 1, framed([b"%d" % count, payload])
        try:
            rest = rest[tcp.send(rest) :]
        except TimeoutError:
            if count * len(payload) > 12 << 20:  # or the server was only slow
                break
    ends.at_router += ends.server.sockets.take_messages()
    assert len(ends.at_router) * len(payload) <= 16 << 20
    ends.until(lambda: len(ends.at_router) == count - 1)
    tcp.sendall(rest)
    ends.until(lambda: len(ends.at_router) == count)
    assert copied(ends.at_router) == [(b"raw", b"%d" % number, payload) for number in range(count)]


def test_a_buffer_is_reused_only_when_its_last_view_is_gone():
    def address(buffer):
        return np.frombuffer(buffer, np.uint8).ctypes.data

    part = _native.new_buffer(100_000)[64:128]
    start = address(part) - 64
    other = _native.new_buffer(100_000)
    assert address(other) != start
    del part
    assert address(_native.new_buffer(100_000)) == start


@pytest.fixture
def region(ends):
    """The dealer is a member, and shares this memory with the server."""
    made, link = OwnedRegion(_native.SHARED_REGION_BYTES), ends.dial(DIRECT).link
    ends.cleanup.callback(made.close)
    at_server = ends.server.sockets.keep(ends.round_trip(b"hello"), dials=False)
    at_server.attach(made.memory, is_server=True, sends=True)
    at_server.admit(0)
    link.attach(open_region(made.reference), is_server=False, sends=True)
    return made


def test_a_slot_is_lent_until_its_last_view_is_gone(ends, region):
    payload = random.Random(0).randbytes(20_000)
    ends.send(b"header", payload)
    ends.until(lambda: ends.at_router)
    assert copied(ends.at_router)[0][1:] == (b"header", payload)
    view = ends.at_router.pop()[2][3:]
    assert np.shares_memory(np.asarray(view), np.asarray(region.memory)) and ends.dealer.link.lent_slots == 1
    assert view == payload[3:]
    del view
    ends.until(lambda: not ends.dealer.link.lent_slots)


def test_a_slot_outside_the_region_is_refused(ends, region):
    head = struct.pack("<BBHI", 0xC1, _native.PROTOCOL_VERSION, SHARED_FRAME, 0)
    ends.send(head + struct.pack("<3Q", _native.SHARED_REGION_BYTES // 2 - 64, 1, 2), b"header")
    with pytest.raises(ProtocolError, match="outside"):
        ends.until(lambda: ends.at_router)


def run_program(text):
    run([sys.executable, "-c", text], cwd=Path(__file__).parent, PYTHONPATH=Path(__file__).parents[1] / "support")


def test_a_thread_that_still_waits_lets_the_interpreter_exit():
    run_program("""
import sys, threading, time
from psrt import _native
from psrt.worker.registry import BARRIER, registered
ticket = _native.Ticket.single(registered(BARRIER), None, None, None, 0, None, 1.0, None, None, False)
threading.Thread(target=ticket.wait, args=[0.3], daemon=True).start()
sys.modules["lingering"] = type("Lingering", (), {"__del__": lambda _, sleep=time.sleep: sleep(0.6)})()
""")


def test_a_forked_child_exits_and_leaves_its_parent_alone():
    run_program("""
import contextlib, gc, os, signal, sys
from psrt import _native
from test_transport import DIRECT, Ends
ends = Ends(DIRECT, contextlib.ExitStack())
ends.dial(DIRECT)
peer = ends.round_trip(b"before")
if not (child := os.fork()):
    signal.alarm(30)
    del ends
    gc.collect()
    _native.new_buffer(100_000)
    sys.exit(7)
assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
assert ends.round_trip(b"after") == peer and ends.dealer.link.handshakes == 1
ends.cleanup.close()
""")


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
def test_a_scheduler_whose_name_does_not_resolve_yet_listens_on_both_kinds_of_address():
    unresolvable = Config(scheduler_host="not..yet", scheduler_port=0)
    with addresses.scheduler_listener(unresolvable) as listener:
        for loopback in ("::1", "127.0.0.1"):
            socket.create_connection((loopback, listener.getsockname()[1]), 5).close()


def test_a_peer_whose_window_is_full_keeps_its_connection():
    config = Config(heartbeat_timeout=1.5)
    io = _native.ControlIo(_native.SocketSettings(1, config.heartbeat_timeout, True))
    with socket.create_server(("127.0.0.1", 0)) as listener, sockets.new_context(config) as context:
        dealer = dealers.dial(io.sockets, context, config, NAME, sockets.tcp_endpoint(*listener.getsockname()), "it")
        with listener.accept()[0] as reader:
            reader.sendall(HANDSHAKE)
            io.sockets.send(NAME, b"header", bytes(left := 32 << 20))
            time.sleep(5)
            while left > 0:
                received = reader.recv(1 << 20)
                assert received
                left -= len(received)
            assert dealer.connected and not dealer.link.timeouts
        io.stop()


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("ib", "ib0 ib10"),
        ("=ib1,eth0", "eth0"),
        ("ib1,eth", "ib10 eth0"),
        ("^docker,ib", "eth0"),
        ("^=ib0", "eth0 docker0 ib10"),
    ],
)
def test_interfaces_match_as_in_nccl(pattern, names):
    assert interfaces.matching(["eth0", "docker0", "ib0", "ib10"], pattern) == names.split()
