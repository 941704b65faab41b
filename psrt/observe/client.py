"""Asks a scheduler for its job's status, from outside the job."""

from psrt.errors import PeerTimeoutError, ProtocolError
from psrt.protocol.progress import Status, StatusRequest
from psrt.transport.locator import Locator


def ask(locator: Locator, seconds: float) -> Status:
    try:
        with locator.connect(seconds) as scheduler:
            scheduler.send(StatusRequest())
            answer, _ = scheduler.receive(seconds)
    except PeerTimeoutError:
        where = locator.root.removeprefix("tcp://")
        raise PeerTimeoutError(f"no scheduler answered at {where} in {seconds:g} s") from None
    if not isinstance(answer, Status):
        raise ProtocolError(f"{scheduler.service} answered with a {type(answer).__name__} message")
    return answer
