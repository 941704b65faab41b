"""A member's connection to one scheduler or standby. Messages arrive once and in order, however often it is mended."""

import os
import time

from psrt import _native
from psrt.config import Config
from psrt.consensus.clocks import Clocks
from psrt.protocol import wire
from psrt.protocol.messages import Abort, Message, Ping
from psrt.protocol.numbering import Numbering
from psrt.protocol.succession import Disowned, Open
from psrt.transport import bulk, dealers, sockets
from psrt.transport.access import Handshake
from psrt.transport.pulse import Pulse, host_identity


class Channel:
    def __init__(
        self,
        native: _native.Sockets,
        context: sockets.Context,
        config: Config,
        endpoint: str,
        member: bytes,
        service: str,
    ) -> None:
        self._native, self.endpoint, self.service, self.name = native, endpoint, service, sockets.new_identity()
        self.dealer = dealers.dial(native, context, bulk.for_control(config), self.name, endpoint, service)
        self.pulse = Pulse(self.dealer.link, Clocks.of(config), time.monotonic())
        self.is_open = self.is_disowned = False
        self._numbering = Numbering()
        self._numbering.numbered(wire.pack(Open(member, host_identity(), os.getpid())))
        self._handshake = Handshake(config.token, service, self._send_unnumbered, self._catch_up)
        self._handshake.start()

    def _send_unnumbered(self, message: Message) -> None:
        self._native.send(self.name, wire.pack(message), bulk.NO_PAYLOAD)

    def _catch_up(self) -> None:
        for frames in self._numbering.unconfirmed():
            self._native.send(self.name, *frames)
        if self.is_open:
            self._send_unnumbered(self._numbering.ping(missing=True))

    def send(self, message: Message) -> None:
        frames = self._numbering.numbered(wire.pack(message))
        if self._handshake.done and (self.dealer.connected or not self.is_open):
            self._native.send(self.name, *frames)

    def look(self, now: float) -> None:
        """Call it several times a second."""
        if self.dealer.look():
            self._handshake.start()
        if self.pulse.look(
            now, self._native.patience * self.dealer.connected, asks=self._handshake.done and self.dealer.connected
        ):
            self._send_unnumbered(self._numbering.ping())

    def consumes(self, message: Message, number: memoryview, now: float) -> bool:
        if isinstance(message, Abort):
            # A scheduler that was restarted refuses what was sent before the new handshake.
            return self.is_open and not number
        if self._handshake.consumes(message) and not (self.is_open and number):
            return True
        if isinstance(message, Ping):
            self._on_ping(message)
        elif isinstance(message, Disowned):
            self.is_disowned = self.is_open
        elif self._numbering.accepts(number):
            self.pulse.is_blocked = False
            self.pulse.beat(now)
            if not isinstance(message, Open):
                return False
            self.is_open, self.pulse.process = True, (message.host, message.pid)
            self.look(now)  # libzmq tells of a connection apart from its messages, and `send` must know of it
        return True

    def _on_ping(self, ping: Ping) -> None:
        for frames in self._numbering.on_ping(ping):
            self._native.send(self.name, *frames)
        self.pulse.is_blocked = self._numbering.lacks(ping)
        if self.pulse.is_blocked:
            self._send_unnumbered(self._numbering.ping(missing=True))
