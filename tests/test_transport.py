"""The bulk path's two implementations, against each other and against raw TCP."""

import contextlib
import random
import socket
import sys
import time

import numpy as np
import pytest
from processes import run

from psrt import _native
from psrt.config import Config
from psrt.transport import dealers, routers, sockets
from psrt.transport.poller import Poller

DIRECT, LIBZMQ = Config(), Config(io_threads=1)
GREETING = (b"\xff" + bytes(8) + b"\x7f\3\0NULL").ljust(64, b"\0")
READY = b"\5READY\x0bSocket-Type\0\0\0\6DEALER\x08Identity\0\0\0\3raw"
HANDSHAKE = GREETING + bytes([4, len(READY)]) + READY
LENGTHS = (0, 1, 255, 256, 4087, 4096, 4097, 70_000, 5_000_000)


class Ends:
    """A router and its dealers, all on this thread."""

    def __init__(self, config, cleanup):
        self.poller, self.context, self.cleanup = Poller(), sockets.new_context(config), cleanup
        cleanup.callback(self.context.term)
        cleanup.callback(self.poller.close)
        listener = socket.create_server(("127.0.0.1", 0))
        self.port = listener.getsockname()[1]
        self.router = routers.serve_on(listener, self.context, config, self.poller)
        cleanup.callback(self.router.close)
        self.dealer, self.at_router, self.at_dealer, self.mended = None, [], [], False

    def dial(self, config):
        self.dealer = dealers.dial(self.context, config, self.poller, "dealer", "127.0.0.1", self.port, "the server")
        self.cleanup.callback(self.dealer.close)
        return self.dealer

    def raw(self):
        tcp = self.cleanup.enter_context(socket.create_connection(("127.0.0.1", self.port)))
        tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return tcp

    def turn(self, seconds=0.01):
        self.router.look()
        self.mended |= bool(self.dealer and self.dealer.look())
        for key in self.poller.ready(seconds):
            if key == "dealer":
                self.at_dealer += [list(map(bytes, frames)) for frames in self.dealer.receive()]
            else:
                self.at_router += [(peer, list(map(bytes, frames))) for peer, frames in self.router.receive(key)]

    def until(self, condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            self.turn()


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


def hung_up(tcp):
    try:
        return not tcp.recv(4096, socket.MSG_DONTWAIT)
    except BlockingIOError:
        return False
    except ConnectionError:
        return True


@pytest.mark.parametrize("ends", [DIRECT, LIBZMQ], ids=["direct", "libzmq"], indirect=True)
@pytest.mark.parametrize("config", [DIRECT, LIBZMQ], ids=["direct", "libzmq"])
def test_either_dealer_talks_to_either_router(ends, config):
    draw, dealer = random.Random(0), ends.dial(config)
    messages = [[b"header %d" % length, draw.randbytes(length)] for length in LENGTHS * 3] + [[b"alone"]] * 200
    for frames in messages:
        dealer.send(frames)
    ends.until(lambda: len(ends.at_router) == len(messages))
    for peer, frames in ends.at_router:
        ends.router.send(peer, frames)
    ends.router.send(b"nobody", [b"dropped"])
    ends.until(lambda: len(ends.at_dealer) == len(messages))
    assert ends.at_dealer == messages and not ends.mended


@pytest.mark.parametrize("most", [1, 7, 5000])
def test_frames_may_be_cut_anywhere(ends, most):
    draw, tcp = random.Random(most), ends.raw()
    messages = [[draw.randbytes(3), draw.randbytes(length)] for length in LENGTHS if length <= 300 * most]
    rest = HANDSHAKE + b"".join(map(framed, messages))
    while rest:
        rest = rest[tcp.send(rest[: draw.randint(1, most)]) :]
        ends.turn(0)
    ends.until(lambda: len(ends.at_router) == len(messages))
    assert ends.at_router == [(b"raw", frames) for frames in messages]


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
    tcp, dealer = ends.raw(), ends.dial(DIRECT)
    tcp.sendall(sent)
    ends.until(lambda: hung_up(tcp))
    dealer.send([b"sound"])
    ends.until(lambda: ends.at_router)
    assert [frames for _, frames in ends.at_router] == [[b"sound"]]


def test_a_peer_that_dials_again_replaces_its_connection(ends):
    old, new = ends.raw(), ends.raw()
    old.sendall(HANDSHAKE + framed([b"first"]) + framed([bytes(9000)])[:5000])
    ends.until(lambda: ends.at_router)
    new.sendall(HANDSHAKE + framed([b"second"]))
    ends.until(lambda: hung_up(old))
    assert ends.at_router == [(b"raw", [b"first"]), (b"raw", [b"second"])]


def test_a_dealer_mends_its_connection_and_keeps_its_identity(ends):
    dealer = ends.dial(DIRECT)
    dealer.send([b"before"])
    ends.until(lambda: ends.at_router)
    dealer._connection.tcp.shutdown(socket.SHUT_RDWR)
    ends.until(lambda: ends.mended)
    dealer.send([b"after"])
    ends.until(lambda: len(ends.at_router) == 2)
    assert ends.at_router[1] == (ends.at_router[0][0], [b"after"])


def test_a_buffer_is_reused_only_when_its_last_view_is_gone():
    def address(buffer):
        return np.frombuffer(buffer, np.uint8).ctypes.data

    part = _native.new_buffer(100_000)[64:128]
    start = address(part) - 64
    other = _native.new_buffer(100_000)
    assert address(other) != start
    del part
    assert address(_native.new_buffer(100_000)) == start


def test_a_lease_ends_with_its_last_view():
    memory = bytearray(b"\1payload")
    view = _native.lease(memoryview(memory), 1, 7, 0)[3:]
    assert (memory[0], view) == (1, b"load")
    del view
    assert memory[0] == 0
    with pytest.raises(ValueError, match="outside"):
        _native.lease(memoryview(memory), 2, 7, 0)


def test_a_thread_that_still_polls_lets_the_interpreter_exit():
    program = """
import sys, threading, time
from psrt.transport.poller import Poller
threading.Thread(target=Poller().ready, args=[0.3], daemon=True).start()
sys.modules["lingering"] = type("Lingering", (), {"__del__": lambda _, sleep=time.sleep: sleep(0.6)})()
"""
    assert run([sys.executable, "-c", program], check=False).returncode == 0
