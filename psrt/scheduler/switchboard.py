"""The connections of a scheduler, or of a server that may become one: numbering, heartbeats and deaths."""

import os
import time
from dataclasses import dataclass
from typing import Protocol

from psrt import _native
from psrt.consensus.actions import Action, Event, Exit, MessageEvent, PeerLostEvent, Send, TickEvent, Warn
from psrt.consensus.clocks import Clocks
from psrt.errors import ProtocolError
from psrt.log import logger
from psrt.protocol import wire
from psrt.protocol.messages import Message, Patience, Ping, Register
from psrt.protocol.numbering import Numbering
from psrt.protocol.object_messages import Alive, CatalogRequest, Found
from psrt.protocol.succession import Disowned, Open, Vote
from psrt.scheduler.registration import describe
from psrt.transport import bulk
from psrt.transport.access import Gate
from psrt.transport.pulse import Pulse, host_identity

TICK_SECONDS = 0.25


class Machine(Protocol):
    def handle(self, event: Event, now: float) -> None: ...

    def flush(self, now: float) -> list[Action]: ...


@dataclass
class _Channel:
    peer: bytes
    member: bytes
    link: _native.Link
    numbering: Numbering
    pulse: Pulse
    name: str = "a member of the job"


class Switchboard:
    """A connection's peer has a new name each time. The state machine knows members by their first."""

    def __init__(self, sockets: _native.Sockets, gate: Gate, clocks: Clocks, machine: Machine) -> None:
        self._sockets, self._gate, self._clocks, self._machine = sockets, gate, clocks, machine
        self._by_peer: dict[bytes, _Channel] = {}
        self._by_member: dict[bytes, _Channel] = {}
        self._clients_heard: dict[bytes, float] = {}
        self.next_tick = time.monotonic()
        self.exit: Exit | None = None

    def receive(self, peer: bytes, message: Message, number: memoryview) -> None:
        """From a peer that has passed the gate. Members number their messages, and outsiders do not."""
        now = time.monotonic()
        if isinstance(message, Open) and peer not in self._by_peer and Numbering().accepts(number):
            self._open(peer, message, now)
        channel = self._by_peer.get(peer)
        if channel is None:
            self._meet_outsider(peer, message, bool(number), now)
        elif isinstance(message, Ping):
            channel.pulse.is_blocked = channel.numbering.lacks(message)
            for frames in channel.numbering.on_ping(message):
                self._sockets.send(peer, *frames)
            self._send(peer, channel.numbering.ping(channel.pulse.is_blocked))
        elif channel.numbering.accepts(number):
            channel.pulse.is_blocked = False
            channel.pulse.beat(now)
            if isinstance(message, Register):
                channel.name = describe(message)
                if refusal := self._gate.bars(message):
                    return self._deliver(Send(channel.member, refusal), now)
            if not isinstance(message, Open):
                self._machine.handle(MessageEvent(channel.member, message), now)

    def _open(self, peer: bytes, message: Open, now: float) -> None:
        if earlier := self._by_member.get(message.member):
            self._close(earlier)
        link = self._sockets.keep(peer, dials=False)
        channel = _Channel(peer, message.member, link, Numbering(), Pulse(link, self._clocks, now))
        channel.pulse.process = message.host, message.pid
        self._by_peer[peer] = self._by_member[message.member] = channel
        self._sockets.send(peer, *channel.numbering.numbered(wire.pack(Open(b"", host_identity(), os.getpid()))))

    def _close(self, channel: _Channel) -> None:
        del self._by_peer[channel.peer], self._by_member[channel.member]
        self._gate.forget(channel.peer)
        self._sockets.forget(channel.peer)

    def _meet_outsider(self, peer: bytes, message: Message, is_numbered: bool, now: float) -> None:
        if is_numbered or isinstance(message, Ping):
            self._send(peer, Disowned())
        elif isinstance(message, Register | Vote) or peer in self._by_member:
            self._send(peer, self._gate.refuse(ProtocolError("the sender is no member of this job")))
        else:
            if isinstance(message, CatalogRequest | Alive):
                self._clients_heard[peer] = now
            if not isinstance(message, Alive):
                self._machine.handle(MessageEvent(peer, message), now)

    def _send(self, peer: bytes, message: Message) -> bool:
        return self._sockets.send(peer, wire.pack(message), bulk.NO_PAYLOAD)

    def turn(self) -> None:
        """After each batch of messages, and by `next_tick`."""
        if (now := time.monotonic()) >= self.next_tick:
            self.next_tick = now + TICK_SECONDS
            self._look(now)
            self._machine.handle(TickEvent(), now)
        for action in self._machine.flush(now):
            if isinstance(action, Send):
                self._deliver(action, now)
            elif isinstance(action, Warn):
                logger.warning("%s", action.text)
            else:
                self.exit = self.exit or action

    def _deliver(self, send: Send, now: float) -> None:
        if isinstance(send.message, Patience):
            self._sockets.patience = send.message.seconds
        if channel := self._by_member.get(send.peer):
            self._sockets.send(channel.peer, *channel.numbering.numbered(wire.pack(send.message)))
        elif not self._send(send.peer, send.message) and isinstance(send.message, Found):
            self._clients_heard[send.peer] = now - self._clocks.death

    def _look(self, now: float) -> None:
        for channel in list(self._by_peer.values()):
            pulse = channel.pulse
            pulse.look(now, self._sockets.patience * (channel.link.up and channel.link.last_send_left))
            pulse.warn_of_silence(channel.name, self._sockets.patience)
            if pulse.has_exited or pulse.lost_seconds >= self._clocks.death:
                self._close(channel)
                self._machine.handle(PeerLostEvent(channel.member, pulse.has_exited), now)
        for client in [client for client, heard in self._clients_heard.items() if now - heard >= self._clocks.death]:
            del self._clients_heard[client]
            self._machine.handle(PeerLostEvent(client), now)

    def links(self) -> list[_native.Link]:
        return [channel.link for channel in self._by_peer.values()]
