"""A server's readiness to take over from the scheduler, on its own port."""

import contextlib
import time

from psrt import _native
from psrt.config import Config
from psrt.consensus.actions import MessageEvent, PeerLostEvent
from psrt.consensus.candidate import Candidate
from psrt.consensus.clocks import Clocks
from psrt.consensus.leader import Leader
from psrt.consensus.replica import StandbyCopy
from psrt.errors import PsrtError, SetupError
from psrt.log import logger
from psrt.protocol import wire
from psrt.protocol.messages import Goodbye, Message, Ping, Roster
from psrt.protocol.object_messages import Alive, CatalogRequest
from psrt.protocol.progress import StatusRequest
from psrt.protocol.succession import Locate, Location, Succeeded
from psrt.scheduler.metrics import Metrics
from psrt.scheduler.switchboard import Switchboard
from psrt.server.herald import Herald
from psrt.transport import bulk, sockets
from psrt.transport.access import Gate
from psrt.transport.addresses import host_port
from psrt.transport.control import Control
from psrt.transport.pulse import has_exited, host_identity

_UNNUMBERED = Ping | Locate | StatusRequest | CatalogRequest | Alive | Succeeded


class StandbyService:
    def __init__(
        self, config: Config, roster: Roster, native: _native.Sockets, gate: Gate, control: Control, copy: StandbyCopy
    ) -> None:
        self._config, self._control, clocks = config, control, Clocks.of(config)
        own = next(server for server in roster.servers if server.number == roster.rank)
        self._news = Succeeded(roster.key, own.address, own.port)
        self.candidate = Candidate(roster.rank, host_identity(), control.follower, copy, clocks)
        self._switchboard = Switchboard(native, gate, clocks, self.candidate)
        self._leader: Leader | None = None
        self._herald: Herald | None = None
        self._metrics: Metrics | None = None

    def takes(self, peer: bytes, message: Message, number: memoryview) -> bool:
        """From a peer that has passed the gate."""
        if is_its_own := bool(number) or isinstance(message, _UNNUMBERED):
            self.candidate.scheduler = Location(*sockets.target_of(self._control.endpoint))
            self._switchboard.receive(peer, message, number)
        return is_its_own

    def turn(self) -> None:
        candidate = self.candidate
        if (now := time.monotonic()) >= self._switchboard.next_tick:
            for member, identity in candidate.awaited().items():
                if has_exited(identity.host, identity.pid):
                    candidate.handle(PeerLostEvent(member, has_exited=True), now)
        if candidate.leader and self._herald and self._herald.order_to_stop:
            candidate.leader.fail(self._herald.order_to_stop)
        self._switchboard.turn()
        if candidate.leader is not self._leader:
            self._change_office()
        if self._metrics:
            self._metrics.show(self._leader)

    def _change_office(self) -> None:
        if self._herald:
            self._herald.close()
        self._leader, self._herald = self.candidate.leader, None
        if self._leader:
            self._herald = Herald(self._config, self._news)
            where = host_port(self._news.address, self._news.port)
            logger.warning("point newcomers at %s or any other server, or start a scheduler at the old address", where)
            try:
                self._metrics = Metrics(self._config)
            except SetupError as error:
                logger.warning("%s", error)

    def close(self, failure: PsrtError | None) -> None:
        """A server that schedules has to judge its own failure. If the job outlives that, it hands over."""
        if leader := self.candidate.leader:
            with contextlib.suppress(MemoryError):
                if failure and leader.replica.state.knows(member := self._control.follower.member):
                    leader.handle(MessageEvent(member, wire.abort_for(failure)), time.monotonic())
                leader.resign("the server that was the scheduler has left the job")
                self._switchboard.turn()
            bulk.await_farewell(self._switchboard.links())
        if self._herald:
            ending = self._switchboard.exit
            self._herald.close(*([wire.abort_for(ending.error) if ending.error else Goodbye()] if ending else []))
        if self._metrics:
            self._metrics.close()
