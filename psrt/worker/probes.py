"""A newcomer shows that it reaches every server, with large packets too, before anyone has to wait for it."""

from collections.abc import Sequence

from psrt import _native
from psrt.config import Config
from psrt.protocol import wire
from psrt.protocol.messages import Endpoint, Message
from psrt.transport import addresses, bulk, dealers, sockets
from psrt.transport.access import Handshake

PROBE_BYTES = 10_000  # more than a jumbo frame


class _Probe:
    def __init__(self, native: _native.Sockets, context: sockets.Context, config: Config, server: Endpoint) -> None:
        self._native, self.name = native, b"%d" % server.number
        self.description = f"server {server.number} at {addresses.host_port(server.address, server.port)}"
        endpoint = sockets.tcp_endpoint(server.address, server.port)
        self.dealer = dealers.dial(native, context, config, self.name, endpoint, self.description)
        self.handshake = Handshake(
            config.token, self.description, self._send, lambda: self.dealer.link.ask_for_echo(PROBE_BYTES)
        )
        self.handshake.start()

    def _send(self, message: Message) -> None:
        self._native.send(self.name, wire.pack(message), bulk.NO_PAYLOAD)


class Probes:
    def __init__(self, context: sockets.Context, config: Config, scheduler: str) -> None:
        self._context, self._config, self._scheduler = context, bulk.for_control(config), scheduler
        self._io = _native.ControlIo(bulk.control_settings(config))
        self._probes: dict[bytes, _Probe] = {}

    def unreached(self, servers: Sequence[Endpoint]) -> list[str]:
        """Call it several times a second."""
        for name, header, _ in self._io.sockets.take_messages():
            self._probes[name].handshake.consumes(wire.unpack(header))
        probes = list(map(self._probe_of, servers))
        for probe in probes:
            if probe.dealer.look():
                probe.handshake.start()
        return [probe.description for probe in probes if not probe.dealer.link.echoes]

    def _probe_of(self, server: Endpoint) -> _Probe:
        if (name := b"%d" % server.number) not in self._probes:
            server = server._replace(address=addresses.seen_from(server.address, self._scheduler))
            self._probes[name] = _Probe(self._io.sockets, self._context, self._config, server)
        return self._probes[name]

    def close(self) -> None:
        for probe in self._probes.values():
            probe.dealer.close()
        self._io.stop()
