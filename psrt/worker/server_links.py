"""A worker's connections to the servers: it dials and greets them, and then hands them to the core."""

import math
import time
from collections.abc import Iterator

from psrt import _native
from psrt.config import Config
from psrt.consensus.clocks import Clocks
from psrt.errors import ProtocolError
from psrt.log import logger
from psrt.protocol import wire
from psrt.protocol.messages import Abort, Attached, Dropped, Endpoint, Hello, Message, Roster, Unreachable, Welcome
from psrt.protocol.pace_messages import Weights
from psrt.protocol.placement import shares_in
from psrt.transport import addresses, dealers, sockets
from psrt.transport.access import Handshake
from psrt.transport.bulk import NO_PAYLOAD
from psrt.transport.shared_memory import open_region
from psrt.worker.path_health import PathHealth
from psrt.worker.probes import PROBE_BYTES

_LONGEST_LOOK_SECONDS = 0.5  # a thread that was kept from dialling must not blame the server
# One flow is trusted with a quarter of Linux's largest send buffer, and with less than clouds allow it.
_BYTES_IN_A_FLOW, _RATE_OF_A_FLOW, _MOST_FLOWS = 1 << 20, 4e9 / 8, 8


def connections_for(bytes_per_second: float, round_trip: float) -> int:
    flows = max(bytes_per_second * round_trip / _BYTES_IN_A_FLOW, bytes_per_second / _RATE_OF_A_FLOW)
    return min(max(1, math.ceil(flows)), _MOST_FLOWS)


class Connection:
    def __init__(
        self, io: _native.WorkerIo, context: sockets.Context, config: Config, server: Endpoint, hello: Hello
    ) -> None:
        self.server, self.hello, self._io = server, hello, io
        self.name = b"server %d, connection %d" % (server.number, hello.connection)
        self.description = f"server {server.number} at {addresses.host_port(server.address, server.port)}"
        endpoint = sockets.tcp_endpoint(server.address, server.port)
        self.dealer = dealers.dial(io.sockets, context, config, self.name, endpoint, self.description)
        self.welcomed = self.shares_memory = False
        self.health = PathHealth(Clocks.of(config))
        self._echoes = self._timeouts = 0
        self.handshake = Handshake(config.token, self.description, self._send, lambda: self._send(hello))
        self.handshake.start()

    def _send(self, message: Message) -> None:
        self._io.sockets.send(self.name, wire.pack(message), NO_PAYLOAD)

    def look(self, elapsed: float) -> bool:
        """Whether the connection has been mended since the last call."""
        link = self.dealer.link
        if link.echoes > self._echoes:
            self.health.prove()
        self._echoes = link.echoes
        if was_mended := self.dealer.look():
            self.handshake.start()
        timed_out, self._timeouts = link.timeouts > self._timeouts, link.timeouts
        self.health.look(
            0.0 if self.dealer.awaits_busy_server() else elapsed, self.dealer.connected, was_mended, timed_out
        )
        return was_mended

    def consumes(self, message: Message) -> bool:
        if isinstance(message, Weights) and self.welcomed:
            return False
        if isinstance(message, Abort):
            # Later, only the scheduler decides who belongs.
            if not self.welcomed and not self.hello.connection:
                raise wire.error_from(message._replace(text=f"{self.description} refused this worker: {message.text}"))
        elif self.handshake.consumes(message):
            pass
        elif isinstance(message, Welcome):
            self._on_welcome(message)
        else:
            return False
        return True

    def _on_welcome(self, message: Welcome) -> None:
        self.welcomed = True
        self.dealer.link.ask_for_echo(PROBE_BYTES)
        if message.region and not self.shares_memory:
            try:
                self.dealer.link.attach(open_region(message.region), is_server=False, sends=True)
                self.shares_memory = True
            except OSError as error:
                logger.info("no shared memory with %s (%s), so using TCP", self.description, error)
        if self.shares_memory:
            self._send(Attached())
        way = "shared memory" if self.shares_memory else "TCP"
        further = f", on connection {self.hello.connection + 1}" if self.hello.connection else ""
        logger.info("connected to %s by %s%s", self.description, way, further)
        self._io.add_server_link(self.server.number, self.dealer.link)


class ServerLinks:
    def __init__(self, io: _native.WorkerIo, context: sockets.Context, config: Config, scheduler: str, address: str):
        self._io, self._context, self._config = io, context, config
        self._scheduler, self._address = scheduler, address
        self._looked = time.monotonic()
        self._by_server: dict[int, list[Connection]] = {}  # in the roster's order
        self._by_name: dict[bytes, Connection] = {}
        self._shares: list[float] = []
        self._reported: tuple[int, ...] = ()

    def silent(self) -> list[str]:
        """The servers that have yet to answer."""
        return [first.description for first, *_ in self._by_server.values() if not first.welcomed]

    def follow(self, roster: Roster) -> None:
        """Closing its connections is what makes a replaced server harmless."""
        for number in self._by_server.keys() - {server.number for server in roster.servers}:
            for connection in self._by_server.pop(number):
                self._by_name.pop(connection.name).dealer.close()
        self._by_server = {s.number: self._by_server.get(s.number) or [self._greet(roster, s)] for s in roster.servers}
        self._shares = shares_in(roster)

    def _greet(self, roster: Roster, server: Endpoint) -> Connection:
        same_host = self._config.shared_memory and server.address == self._address
        server = server._replace(address=addresses.seen_from(server.address, self._scheduler))
        return self._dial(server, Hello(roster.key, roster.members[roster.rank], same_host))

    def _dial(self, server: Endpoint, hello: Hello) -> Connection:
        connection = Connection(self._io, self._context, self._config, server, hello)
        return self._by_name.setdefault(connection.name, connection)

    def widen(self, window: _native.Window) -> None:
        """Opens further connections where one cannot fill the link."""
        for connections, share in zip(self._by_server.values(), self._shares, strict=True):
            first = connections[0]
            wanted = self._config.connections or connections_for(window.rate * share, window.round_trip)
            while first.welcomed and not first.shares_memory and len(connections) < wanted:
                connections.append(self._dial(first.server, first.hello._replace(connection=len(connections))))

    def receive(self) -> Iterator[tuple[Weights, memoryview]]:
        """What the core leaves to Python. Raises once its thread has failed."""
        for name, header, payload in self._io.sockets.take_messages():
            connection = self._by_name.get(name)
            if connection and not connection.consumes(message := wire.unpack(header)):
                if not isinstance(message, Weights):
                    raise ProtocolError(f"{connection.description} sent an unexpected {type(message).__name__} message")
                yield message, payload

    def news(self, patient: bool = False) -> Iterator[Message]:
        """For the scheduler. While `patient`, a server that has never answered is not given up."""
        now = time.monotonic()
        elapsed, self._looked = min(now - self._looked, _LONGEST_LOOK_SECONDS), now
        suspects: list[Connection] = []
        for connection in self._by_name.values():
            if connection.look(elapsed):
                yield Dropped(connection.server.number)
            if connection.health.is_suspect and (connection.welcomed or not (patient or connection.hello.connection)):
                suspects.append(connection)
        # All at once, since a worker that reaches none is itself the one that is cut off.
        has_failed = any(suspect.health.has_failed for suspect in suspects)
        overdue = tuple(sorted({suspect.server.number for suspect in suspects})) if has_failed else ()
        if overdue and overdue != self._reported:
            yield Unreachable(overdue, any(suspect.health.drops_large_packets for suspect in suspects))
        self._reported = overdue

    def close(self) -> None:
        self._by_server = {}
        while self._by_name:
            self._by_name.popitem()[1].dealer.close()
