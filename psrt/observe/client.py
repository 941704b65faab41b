"""Asks a scheduler for its job's status, from outside the job."""

from psrt.config import Config
from psrt.errors import PeerTimeoutError, ProtocolError
from psrt.protocol.progress import Status, StatusRequest
from psrt.transport.client_connection import ClientConnection


def ask(config: Config, endpoint: str, seconds: float) -> Status:
    where = endpoint.removeprefix("tcp://")
    try:
        with ClientConnection(config, endpoint, f"the scheduler at {where}", seconds) as scheduler:
            scheduler.send(StatusRequest())
            answer, _ = scheduler.receive(seconds)
    except PeerTimeoutError:
        raise PeerTimeoutError(f"no scheduler answered at {where} in {seconds:g} s") from None
    if not isinstance(answer, Status):
        raise ProtocolError(f"{endpoint} answered with a {type(answer).__name__} message, so it is no scheduler")
    return answer
