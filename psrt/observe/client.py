"""Asks a scheduler for its job's status, from outside the job."""

import zmq

from psrt.config import Config
from psrt.errors import PeerTimeoutError, ProtocolError
from psrt.net import sockets, wire
from psrt.net.messages import Abort
from psrt.net.progress import Status, StatusRequest


def ask(config: Config, endpoint: str, seconds: float) -> Status:
    context = sockets.new_context(config)
    try:
        dealer = sockets.control_socket(context, zmq.DEALER, config)
        sockets.connect(dealer, endpoint)
        dealer.send(wire.pack(StatusRequest()))
        if not dealer.poll(int(1000 * seconds)):
            raise PeerTimeoutError(f"no scheduler answered at {endpoint.removeprefix('tcp://')} in {seconds:g} s")
        answer = wire.unpack(dealer.recv())
    finally:
        context.destroy(0)
    if isinstance(answer, Abort):
        raise wire.error_from(answer)
    if not isinstance(answer, Status):
        raise ProtocolError(f"{endpoint} answered with a {type(answer).__name__} message, so it is no scheduler")
    return answer
