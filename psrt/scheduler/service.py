"""The scheduler's I/O loop."""

import secrets
import socket
import time

import zmq

from psrt.config import Config
from psrt.errors import ProtocolError, SetupError
from psrt.log import logger
from psrt.net import sockets, wire
from psrt.scheduler.state import Event, MessageEvent, PeerLostEvent, SchedulerState, Send, TickEvent, Warn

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
            sockets.adopt(self._router, listener)
        job = secrets.token_hex(8)
        self._state = SchedulerState(job, config.machines, config.servers, config.start_timeout, time.monotonic())
        self._unreachable: list[bytes] = []
        self._running = True

    def run(self) -> None:
        """Returns when all workers have left. Raises if the job fails."""
        next_tick = time.monotonic()
        try:
            while self._running:
                self._router.poll(0 if self._unreachable else int(max(0, next_tick - time.monotonic()) * 1000) + 1)
                self._receive()
                # Only after the backlog, which may hold a peer's last words.
                while self._unreachable and not sockets.readable(self._router):
                    self._apply(PeerLostEvent(self._unreachable.pop(0)))
                if time.monotonic() >= next_tick:
                    next_tick = time.monotonic() + TICK_SECONDS
                    self._apply(TickEvent())
                    if self._exporter:
                        self._exporter.status = self._state.status(time.monotonic())
        finally:
            self._context.destroy(sockets.FAREWELL_MS)
            if self._exporter:
                self._exporter.close()

    def _receive(self) -> None:
        for peer, frame, *_ in sockets.drain(self._router):
            try:
                message = wire.unpack(frame)
            except ProtocolError as error:
                logger.warning("refused a message: %s", error)
                sockets.route(self._router, peer, wire.pack(wire.abort_for(error)))
            else:
                self._apply(MessageEvent(peer, message))

    def _apply(self, event: Event) -> None:
        for action in self._state.handle(event, time.monotonic()):
            if isinstance(action, Send):
                if not sockets.route(self._router, action.peer, wire.pack(action.message)):
                    self._unreachable.append(action.peer)
            elif isinstance(action, Warn):
                logger.warning("%s", action.text)
            elif action.error:
                raise action.error
            else:
                self._running = False
