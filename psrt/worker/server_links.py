"""A worker's connections to the servers."""

import time
from collections.abc import Iterator

from psrt.config import Config
from psrt.log import logger
from psrt.protocol import wire
from psrt.protocol.messages import Abort, Attached, Dropped, Endpoint, Hello, Message, Roster, Unreachable, Welcome
from psrt.transport import addresses, dealers, sockets
from psrt.transport.access import Handshake
from psrt.transport.bulk import Channel, Payload
from psrt.transport.poller import Poller
from psrt.transport.shared_memory import open_region
from psrt.worker.stats import Stats

_LONGEST_LOOK_SECONDS = 0.5  # a thread that was kept from dialling must not blame the server
_UNREACHABLE_SECONDS = 3.0  # longer than the scheduler takes to notice a death, which it can name better


class ServerLink(Channel):
    """It is its own key in the poller."""

    def __init__(
        self, context: sockets.Context, config: Config, poller: Poller, server: Endpoint, hello: Hello, stats: Stats
    ) -> None:
        self.number, self._stats = server.number, stats
        self.description = f"server {self.number} at {addresses.host_port(server.address, server.port)}"
        self.dealer = dealers.dial(context, config, poller, self, server.address, server.port, self.description)
        super().__init__(self.dealer.send)
        self.welcomed = False
        self.seconds_down = 0.0
        self._unsent: list[tuple[Message, Payload | None]] = []
        send = super().send
        self.handshake = Handshake(config.token, self.description, send, lambda: send(hello))
        self.handshake.start()

    def send(self, message: Message, payload: Payload | None = None) -> int:
        if not self.welcomed:
            self._unsent.append((message, payload))
            return 0
        before = self.shared_bytes_sent
        sent = super().send(message, payload)
        self._stats.shared_memory_bytes_sent += self.shared_bytes_sent - before
        return sent

    def receive(self) -> Iterator[tuple[Message, memoryview]]:
        for frames in self.dealer.receive():
            message, payload = self.open(frames)
            if isinstance(message, Abort):
                if not self.welcomed:  # later, only the scheduler decides who belongs
                    raise wire.error_from(
                        message._replace(text=f"{self.description} refused this worker: {message.text}")
                    )
            elif self.handshake.consumes(message):
                continue
            elif isinstance(message, Welcome):
                self._on_welcome(message)
            else:
                self._stats.bytes_received += len(frames[0]) + len(payload)
                yield message, payload

    def _on_welcome(self, message: Welcome) -> None:
        self.welcomed = True
        if message.region and not self.shares_memory:
            try:
                self.attach(open_region(message.region))
            except OSError as error:
                logger.info("no shared memory with %s (%s), so using TCP", self.description, error)
        if self.shares_memory:
            self.send(Attached())
        logger.info("connected to %s by %s", self.description, "shared memory" if self.shares_memory else "TCP")
        while self._unsent:
            self.send(*self._unsent.pop(0))


class ServerLinks:
    def __init__(
        self, context: sockets.Context, config: Config, poller: Poller, scheduler: str, address: str, stats: Stats
    ) -> None:
        self._context, self._config, self._poller, self._stats = context, config, poller, stats
        self._looked = time.monotonic()
        self._scheduler, self._address = scheduler, address
        self.links: list[ServerLink] = []  # in the roster's order
        self._reported: tuple[int, ...] = ()

    def follow(self, roster: Roster) -> None:
        """Closing its link is what makes a replaced server harmless."""
        known = {link.number: link for link in self.links}
        self.links = [known.pop(s.number) if s.number in known else self._dial(roster, s) for s in roster.servers]
        for link in known.values():
            link.dealer.close()

    def _dial(self, roster: Roster, server: Endpoint) -> ServerLink:
        hello = Hello(
            roster.job, roster.members[roster.rank], self._config.shared_memory and server.address == self._address
        )
        # A server that reaches the scheduler over loopback is on the scheduler's host.
        if addresses.is_loopback(server.address) and not addresses.is_loopback(self._scheduler):
            server = server._replace(address=self._scheduler)
        return ServerLink(self._context, self._config, self._poller, server, hello, self._stats)

    def news(self, patient: bool = False) -> Iterator[Message]:
        """For the scheduler. While `patient`, a server that has never answered is not given up."""
        now = time.monotonic()
        elapsed, self._looked = min(now - self._looked, _LONGEST_LOOK_SECONDS), now
        for link in self.links:
            lost = 0.0 if link.dealer.awaits_busy_server() else elapsed
            if link.dealer.look():
                link.handshake.start()
                yield Dropped(link.number)
            link.seconds_down = 0.0 if link.dealer.connected else link.seconds_down + lost
        down = {
            link.number: link.seconds_down
            for link in self.links
            if link.seconds_down and (link.welcomed or not patient)
        }
        overdue = tuple(down) if max(down.values(), default=0) >= _UNREACHABLE_SECONDS else ()
        if overdue and overdue != self._reported:
            yield Unreachable(overdue)
        self._reported = overdue

    def round_trip(self) -> float:
        """To the farthest server, in seconds."""
        return max((link.dealer.round_trip() for link in self.links), default=0.0)

    def close(self) -> None:
        while self.links:
            self.links.pop().dealer.close()
