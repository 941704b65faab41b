"""A worker's connections to the servers."""

import time
from collections.abc import Iterator

import zmq

from psrt.config import Config
from psrt.errors import ProtocolError, SetupError
from psrt.log import logger
from psrt.net import addresses, bulk, sockets, wire
from psrt.net.bulk import Channel, Payload
from psrt.net.control import FIRST_REMINDER_SECONDS, REMINDER_SECONDS, Control, start_timeout
from psrt.net.messages import Abort, Attached, Endpoint, Hello, Message, Roster, Welcome
from psrt.net.shared_memory import open_region
from psrt.worker.stats import Stats

_MESSAGES_PER_TURN = 8


class ServerLink(Channel):
    def __init__(self, context: sockets.Context, server: int, endpoint: Endpoint, stats: Stats) -> None:
        self.socket = sockets.data_socket(context, zmq.DEALER)
        super().__init__(self.socket)
        self.server = server
        self.description = f"server {server} at {addresses.host_port(*endpoint)}"
        self.watch = sockets.ConnectionWatch(self.socket)
        self._stats = stats
        sockets.connect(self.socket, sockets.tcp_endpoint(*endpoint))

    def send(self, message: Message, payload: Payload | None = None) -> int:
        before = self.shared_bytes_sent
        sent = super().send(message, payload)
        self._stats.shared_memory_bytes_sent += self.shared_bytes_sent - before
        return sent

    def receive(self) -> Iterator[tuple[Message, memoryview]]:
        for _ in range(_MESSAGES_PER_TURN):
            if not sockets.readable(self.socket):
                return
            frames = bulk.receive_frames(self.socket)
            message, payload = self.open(frames)
            self._stats.bytes_received += len(frames[0]) + len(payload)
            yield message, payload

    def accept_welcome(self) -> None:
        message, _ = self.open(bulk.receive_frames(self.socket))
        if isinstance(message, Abort):
            raise SetupError(f"{self.description} refused this worker: {wire.error_from(message)}")
        if not isinstance(message, Welcome):
            raise ProtocolError(f"{self.description} sent an unexpected {type(message).__name__} message")
        if message.region:
            try:
                region = open_region(message.region)
            except OSError as error:
                logger.info("no shared memory with %s (%s), so using TCP", self.description, error)
            else:
                self.send(Attached())
                self.attach(region)
        logger.info("connected to %s by %s", self.description, "shared memory" if self.shares_memory else "TCP")

    def close(self) -> None:
        self.watch.close()
        self.socket.close()


def reachable_endpoint(endpoint: Endpoint, scheduler: str) -> Endpoint:
    """A server that reaches the scheduler over loopback is on the scheduler's host."""
    if addresses.is_loopback(endpoint.address) and not addresses.is_loopback(scheduler):
        return Endpoint(scheduler, endpoint.port)
    return endpoint


def greet(links: list[ServerLink], roster: Roster, config: Config, control: Control) -> float:
    """Returns once every server has answered, with the seconds of a round trip to the farthest."""
    own_address = roster.machine_addresses[config.machine]
    for link, endpoint in zip(links, roster.servers, strict=True):
        link.send(Hello(roster.job, roster.rank, config.shared_memory and endpoint.address == own_address))
    _await_answers(links, roster, config, control)
    round_trip = max((link.watch.round_trip() for link in links), default=0.0)
    logger.info("the farthest server is a round trip of %.3f ms away", 1000 * round_trip)
    return round_trip


def _await_answers(links: list[ServerLink], roster: Roster, config: Config, control: Control) -> None:
    silent = {link.socket: link for link in links}
    deadline = time.monotonic() + config.start_timeout
    reminder = time.monotonic() + FIRST_REMINDER_SECONDS
    while silent:
        seconds = max(0.0, min(deadline, reminder) - time.monotonic())
        for socket in zmq.select([*silent, *control.sockets], [], [], seconds)[0]:
            if socket in silent:
                silent.pop(socket).accept_welcome()
        list(control.receive())
        now = time.monotonic()
        if silent and now >= min(deadline, reminder):
            awaited = (
                f"{', '.join(link.description for link in silent.values())} to answer rank {roster.rank}; "
                "check firewalls, and DMLC_NODE_HOST or DMLC_INTERFACE on the server"
            )
            if now >= deadline:
                raise start_timeout(config.start_timeout, awaited)
            logger.warning("waiting for %s", awaited)
            reminder = now + REMINDER_SECONDS
