"""The scheduler at the address where the job began. Once a server has taken over, it only points to that server."""

from psrt.consensus.actions import Action, Event, Exit, MessageEvent, PeerLostEvent, Send, Warn
from psrt.consensus.clocks import Clocks
from psrt.consensus.leader import Leader
from psrt.errors import OUTAGE_HINT, PeerLostError
from psrt.protocol import wire
from psrt.protocol.messages import Abort, Goodbye, Message, Register
from psrt.protocol.succession import Locate, Location, Succeeded
from psrt.transport.addresses import host_port

_STOPPED = PeerLostError("the scheduler was told to stop")


class Root:
    def __init__(self, leader: Leader, clocks: Clocks) -> None:
        self.leader: Leader | None = leader
        self._members = leader.replica.state.members
        self._patience = clocks.succession
        self._successor: Location | None = None
        self._herald, self._loss, self._deadline = b"", "", 0.0
        self._newcomers: set[bytes] = set()
        self._out: list[Action] = []

    @property
    def has_started(self) -> bool:
        """Whether a job began under this process."""
        return self._members.epoch >= 0

    def stop(self) -> None:
        """Ends the job, whoever schedules it."""
        if self.leader:
            return self.leader.fail(_STOPPED)
        self._out += [Send(self._herald, wire.abort_for(_STOPPED)), Exit(_STOPPED)]

    def handle(self, event: Event, now: float) -> None:
        if isinstance(event, MessageEvent) and isinstance(event.message, Succeeded):
            self._on_succession(event.peer, event.message, now)
        elif self.leader:
            self.leader.handle(event, now)
        elif isinstance(event, MessageEvent):
            self._receive(event.peer, event.message)
        elif isinstance(event, PeerLostEvent):
            self._newcomers.discard(event.peer)
        elif now >= self._deadline:
            self._out.append(Exit(PeerLostError(self._loss)))

    def _on_succession(self, herald: bytes, news: Succeeded, now: float) -> None:
        where, successor = host_port(news.address, news.port), Location(news.address, news.port)
        if self.leader:
            if not self.has_started:  # it has been restarted
                self._newcomers, self.leader = set(self.leader.members), None
            elif self._members.key == news.key:
                self.leader.resign(f"the server at {where} has taken over as the scheduler")
            else:
                return
        if successor != self._successor:
            self._out.append(Warn(f"the server at {where} schedules the job, so this process only points there"))
        self._successor, self._herald = successor, herald
        self._loss, self._deadline = f"the successor at {where} died or became unreachable", now + self._patience
        self._out += [Send(peer, successor) for peer in (*self._newcomers, herald)]
        self._newcomers = set()

    def _receive(self, peer: bytes, message: Message) -> None:
        if peer == self._herald and isinstance(message, Goodbye | Abort):
            self._out.append(Exit(wire.error_from(message) if isinstance(message, Abort) else None))
        elif self._successor and isinstance(message, Register | Locate):
            self._out.append(Send(peer, self._successor))
        elif isinstance(message, Register):
            self._newcomers.add(peer)

    def flush(self, now: float) -> list[Action]:
        actions, self._out = (self.leader.flush(now) if self.leader else []) + self._out, []
        if self.leader and (reason := self.leader.resigned):
            self.leader, self._deadline = None, now + self._patience
            self._loss = f"{reason}, and has heard of no successor{OUTAGE_HINT}"
        return actions
