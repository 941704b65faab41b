"""The scheduler's I/O loop."""

import secrets
import socket
import time

import zmq

from psrt.config import Config
from psrt.errors import PeerLostError, ProtocolError, SetupError
from psrt.log import logger
from psrt.protocol import wire
from psrt.protocol.messages import Message, Ping, Register
from psrt.protocol.numbering import HEAL_SECONDS, Numbering
from psrt.protocol.object_messages import Found
from psrt.scheduler.actions import Event, MessageEvent, PeerLostEvent, Send, TickEvent, Warn
from psrt.scheduler.state import SchedulerState
from psrt.transport import access, sockets

TICK_SECONDS = 0.25


class Scheduler:
    def __init__(self, config: Config, listener: socket.socket | str) -> None:
        """`listener` is a listening TCP socket, or the ZeroMQ endpoint of a job on one machine."""
        self._exporter = None
        if config.metrics_port:
            from psrt.observe.metrics import Exporter

            self._exporter = Exporter(config)
        self._context = sockets.new_context(config)
        self._router = sockets.control_socket(self._context, zmq.ROUTER, config)
        if isinstance(listener, str):
            try:
                self._router.bind(listener)
            except zmq.ZMQError:
                self._context.destroy()
                raise SetupError(
                    "another job of this machine, or another local rank 0, is running under the same "
                    "PSRT_JOB_ID: give each job its own, or start it with bpslaunch"
                ) from None
        else:
            access.warn_if_open(config, listener, "the scheduler")
            sockets.adopt(self._router, listener)
        job = secrets.token_hex(8)
        self._state = SchedulerState(
            job, config.machines, config.servers, config.start_timeout, time.monotonic(), config.min_workers
        )
        self._gate = access.Gate(config.token, "the scheduler")
        self._numberings: dict[bytes, Numbering] = {}  # of those who have registered, until their connections end
        self._down_since: dict[bytes, float] = {}
        self._lost_clients: set[bytes] = set()
        self._running = True

    def run(self) -> None:
        """Returns when all workers have left. Raises if the job fails."""
        next_tick = time.monotonic()
        try:
            while self._running:
                self._router.poll(int(max(0, next_tick - time.monotonic()) * 1000) + 1)
                self._receive()
                if time.monotonic() >= next_tick:
                    next_tick = time.monotonic() + TICK_SECONDS
                    self._ping()
                    self._apply(TickEvent())
                    if self._exporter:
                        self._exporter.status = self._state.status(time.monotonic())
        finally:
            self._context.destroy(sockets.FAREWELL_MS)
            if self._exporter:
                self._exporter.close()

    def _ping(self) -> None:
        now = time.monotonic()
        for peer, numbering in list(self._numberings.items()):
            if self._send(peer, numbering.ping()):
                self._down_since.pop(peer, None)
            elif now - self._down_since.setdefault(peer, now) >= HEAL_SECONDS:
                del self._numberings[peer], self._down_since[peer]
                self._apply(PeerLostEvent(peer))
        while self._lost_clients:
            self._apply(PeerLostEvent(self._lost_clients.pop()))

    def _send(self, peer: bytes, message: Message) -> bool:
        return sockets.route(self._router, peer, wire.pack(message))

    def _receive(self) -> None:
        for peer, frame, *number in sockets.drain(self._router):
            try:
                message = wire.unpack(frame)
            except ProtocolError as error:
                self._send(peer, self._gate.refuse(error))
                continue
            if peer not in self._numberings and (answer := self._gate.answer(peer, message)):
                self._send(peer, answer)
            elif self._is_next(peer, message, number):
                self._apply(MessageEvent(peer, message))

    def _is_next(self, peer: bytes, message: Message, number: list[bytes]) -> bool:
        """Members number their messages, and outsiders do not."""
        if isinstance(message, Register) and peer not in self._numberings:
            self._numberings[peer] = Numbering()
        numbering = self._numberings.get(peer)
        if numbering is None:
            if number or isinstance(message, Ping):
                expelled = PeerLostError("the scheduler took this process for dead, and the job went on without it")
                self._send(peer, wire.abort_for(expelled))
                return False
            return True
        if isinstance(message, Ping):
            for frames in numbering.on_ping(message)[0]:
                sockets.route(self._router, peer, *frames)
            return False
        return numbering.accepts(number[0] if number else b"")

    def _apply(self, event: Event) -> None:
        for action in self._state.handle(event, time.monotonic()):
            if isinstance(action, Send):
                frame, numbering = wire.pack(action.message), self._numberings.get(action.peer)
                if numbering:
                    sockets.route(self._router, action.peer, *numbering.numbered(frame))
                elif not sockets.route(self._router, action.peer, frame) and isinstance(action.message, Found):
                    self._lost_clients.add(action.peer)
            elif isinstance(action, Warn):
                logger.warning("%s", action.text)
            elif action.error:
                raise action.error
            else:
                self._running = False
