"""The scheduler's I/O loop."""

import contextlib
import secrets
import select
import socket
import time

from psrt import _native
from psrt.config import Config
from psrt.consensus.clocks import Clocks
from psrt.consensus.leader import Leader
from psrt.consensus.replica import Replica
from psrt.errors import ProtocolError
from psrt.protocol import wire
from psrt.scheduler.metrics import Metrics
from psrt.scheduler.root import Root
from psrt.scheduler.state import SchedulerState
from psrt.scheduler.switchboard import Switchboard
from psrt.transport import access, beacon, bulk, sockets
from psrt.transport.pulse import host_identity


class Scheduler:
    def __init__(self, config: Config, listener: socket.socket) -> None:
        """`listener` is a TCP socket, or the Unix socket of a job on one machine."""
        now, clocks, job = time.monotonic(), Clocks.of(config), secrets.token_hex(8)
        # The kernel lets only this user reach a Unix socket.
        key = "" if listener.family == socket.AF_UNIX else secrets.token_hex(32)
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(listener)
            if key:
                endpoint = sockets.tcp_endpoint(*listener.getsockname()[:2])
                cleanup.callback(beacon.Key(endpoint, config, key).close)
            self._metrics = cleanup.enter_context(contextlib.closing(Metrics(config)))
            context, config = sockets.new_context(config), bulk.for_control(config)
            cleanup.callback(context.term)
            self._io = _native.ControlIo(bulk.control_settings(config))
            if router := bulk.serve_on(listener, self._io.sockets, context, config):
                cleanup.callback(router.close, sockets.FAREWELL_MS)
            cleanup.callback(self._io.stop)
            self._cleanup = cleanup.pop_all()
        state = SchedulerState(job, config.machines, config.servers, config.start_timeout, now, config.min_workers, key)
        self._root = Root(Leader(Replica(state, now), now, host_identity()), clocks)
        self._gate = access.Gate(
            config.token, "the scheduler", self._io.sockets.trust, key, lambda: self._root.has_started
        )
        self._switchboard = Switchboard(self._io.sockets, self._gate, clocks, self._root)
        self._must_stop = False

    def stop(self) -> None:
        """Ends the job. A signal's handler may call it."""
        self._must_stop = True

    def run(self) -> None:
        """Returns when all workers have left. Raises if the job fails."""
        switchboard, poller = self._switchboard, select.poll()
        poller.register(self._io.descriptor, select.POLLIN)
        with self._cleanup:
            while not switchboard.exit:
                poller.poll(sockets.milliseconds(switchboard.next_tick - time.monotonic()) + 1)
                self._io.clear_wakeup()
                for peer, header, number in self._io.sockets.take_messages():
                    self._receive(peer, header, number)
                if self._must_stop:
                    self._root.stop()
                switchboard.turn()
                self._metrics.show(self._root.leader)
            bulk.await_farewell(switchboard.links())
        if switchboard.exit.error:
            raise switchboard.exit.error

    def _receive(self, peer: bytes, header: memoryview, number: memoryview) -> None:
        try:
            message = wire.unpack(header)
            answer = self._gate.answer(peer, message)
        except ProtocolError as error:
            answer = self._gate.refuse(error)
        if answer is not None:
            self._io.sockets.send(peer, wire.pack(answer), bulk.NO_PAYLOAD)
        else:
            self._switchboard.receive(peer, message, number)
