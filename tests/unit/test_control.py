"""A member's connection follows its vote."""

import socket
import time

from psrt.config import Config
from psrt.protocol.succession import Electorate, Electorates, Standby
from psrt.transport import sockets
from psrt.transport.control import Control


def test_one_death_costs_one_standby_its_turn_when_a_vote_brings_the_news_first():
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        standbys = tuple(Standby(n, n, *listener.getsockname()) for n, listener in enumerate((first, second)))
        context = sockets.new_context(Config())
        control = Control(context, Config(), sockets.tcp_endpoint(*second.getsockname()))
        try:
            control.follower.electorates = Electorates(pending=(Electorate(standbys, (0, 1, 2)),))
            control._channel.pulse._exited_at = time.monotonic() - 1
            control.follower.lose("the scheduler died", time.monotonic(), is_certain=True)  # as its candidate does
            assert not list(control.receive())
            assert control.follower.candidate == standbys[0]
            assert sockets.target_of(control.endpoint) == first.getsockname()
        finally:
            control.close()
            context.term()
