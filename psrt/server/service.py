"""The service around the server's core: who may connect, epochs, and the messages that are Python's."""

import contextlib
import os
import select
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from typing import cast

from psrt import _native
from psrt.compression.arrays import encoded
from psrt.compression.layout import Layout, layout_of
from psrt.config import MAX_CONNECTIONS, Config
from psrt.consensus.follower import Dial
from psrt.consensus.replica import StandbyCopy
from psrt.errors import PeerLostError, ProtocolError, PsrtError, lack_of_resources
from psrt.log import logger
from psrt.protocol import wire
from psrt.protocol.messages import (
    Attached,
    Goodbye,
    Hello,
    Knock,
    Message,
    Patience,
    Proof,
    Register,
    Release,
    Residual,
    Roster,
    Rostered,
    Welcome,
)
from psrt.protocol.object_messages import Done, Drop, ObjectRequest
from psrt.protocol.pace_messages import Change, Seed
from psrt.protocol.succession import Dismissed
from psrt.server import moving_residuals
from psrt.server.held_weights import HeldWeights
from psrt.server.object_store import Answer, ObjectStore
from psrt.server.observer import Observer
from psrt.server.standby import StandbyService
from psrt.transport import access, addresses, bulk, sockets
from psrt.transport.bulk import NO_PAYLOAD
from psrt.transport.control import LOOK_SECONDS, Control
from psrt.transport.pulse import host_identity
from psrt.transport.shared_memory import OwnedRegion

_MOST_EARLY_RESIDUALS = 1024


def serve(config: Config, listener: socket.socket | None = None) -> None:
    """Returns when all workers have left. Raises if the job fails."""
    deadline = time.monotonic() + config.start_timeout
    scheduler = addresses.scheduler_address(config, deadline)
    address = addresses.advertised_address(config, scheduler)
    with contextlib.ExitStack() as cleanup:
        listener = cleanup.enter_context(listener or addresses.server_listener(config, address))
        bound, port = listener.getsockname()[:2]
        context = sockets.new_context(config)
        cleanup.callback(context.term)
        copy = StandbyCopy()
        control = Control(context, config, sockets.tcp_endpoint(scheduler, config.scheduler_port), copy=copy)
        failure = None
        try:
            identity = Register("server", config.machines, config.servers, socket.gethostname(), os.getpid(), address)
            control.send(identity._replace(port=port, min_workers=config.min_workers, host=host_identity()))
            roster = control.await_place(deadline)
            assert isinstance(roster, Roster)
            control.own_server = Dial({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(bound, bound), port, roster.rank)
            logger.info("server %d listens on %s", roster.rank, addresses.host_port(address, port))
            io = _native.ServerIo(roster.rank, bulk.server_settings(config), config.server_threads, config.traces)
            if router := bulk.serve_on(listener, io.sockets, context, config):
                cleanup.callback(router.close, sockets.FAREWELL_MS)
            cleanup.callback(io.stop)
            _Server(config, roster, io, control, copy).run()
        except PsrtError as error:
            failure = error
            raise
        finally:
            control.close(failure)


def plugin_layout(packed: bytes, step: int) -> Layout:
    """Raises if this server lacks the tensor's plug-in."""
    tensor = wire.unpack_tensor(packed)
    return layout_of(tensor.dtype, tensor.shape, tensor.op, tensor.codec).at(step)


class _Server:
    def __init__(
        self, config: Config, roster: Roster, io: _native.ServerIo, control: Control, copy: StandbyCopy
    ) -> None:
        self._config, self._roster, self._io, self._sockets, self._control = config, roster, io, io.sockets, control
        self._weights, self._objects = HeldWeights(), ObjectStore(config.object_bytes)
        self._gate = access.Gate(config.token, f"server {roster.rank}", io.sockets.trust, roster.key)
        self._standby = StandbyService(config, roster, io.sockets, self._gate, control, copy)
        self._placed_in, self._confirmed = roster.epoch, -1  # epochs
        self._move: moving_residuals.Move | None = None
        self._early_residuals: list[tuple[bytes, Residual, memoryview]] = []
        self._hellos: dict[bytes, Hello] = {}  # by peer
        self._peers: dict[tuple[int, int], bytes] = {}  # by member and connection
        self._rank_of: dict[int, int] = {}  # by member
        self._regions: dict[bytes, OwnedRegion] = {}  # by peer
        self._plugin_threads = ThreadPoolExecutor(config.server_threads, "psrt-plug-in")
        self._observer = Observer(config, roster, io)
        self._follow(roster)

    def run(self) -> None:
        poller, failure = select.poll(), cast(PsrtError | None, None)
        poller.register(self._control.descriptor, select.POLLIN)
        poller.register(self._io.descriptor, select.POLLIN)
        try:
            while self._look():
                self._io.clear_wakeup()
                for peer, header, payload in self._sockets.take_messages():
                    self._receive(peer, header, payload)
                for folds in self._io.take_plugin_folds():
                    self._plugin_threads.submit(self._io.fold, folds, plugin_layout)
                self._standby.turn()
                poller.poll(sockets.milliseconds(LOOK_SECONDS))
        except PsrtError as error:  # first, since a timeout is also an OSError
            failure = error
            raise
        except (MemoryError, OSError) as error:  # its own trouble, which the other servers outlive
            failure = PeerLostError(f"server {self._roster.rank} {lack_of_resources(error)}")
            raise failure from None
        finally:
            self._standby.close(failure)
            self._plugin_threads.shutdown(cancel_futures=True)
            self._observer.close()
            for region in self._regions.values():
                region.close()

    def _look(self) -> bool:
        """False once the job is over."""
        self._observer.report(self._control.send)
        for message in self._control.receive():
            if isinstance(message, Goodbye):
                return False
            if isinstance(message, Roster):
                self._follow(message)
            elif isinstance(message, Release):
                self._io.forget_state_under(encoded(f"{message.wrapper}/"))
                self._weights.forget(message.wrapper)
            elif isinstance(message, Patience):
                self._sockets.patience = message.seconds
            elif isinstance(message, Drop):
                self._answer_clients(self._objects.drop(message.key))
            elif isinstance(message, Dismissed):
                self._standby.candidate.on_dismissal(message)
        # The workers hear of an epoch only once its residuals are in place.
        if self._confirmed < self._roster.epoch and (self._move is None or self._move.is_done):
            self._confirmed, self._move = self._roster.epoch, None
            self._control.send(Rostered(self._confirmed))
        return True

    def _send(self, peer: bytes, message: Message, payload: memoryview = NO_PAYLOAD) -> None:
        self._sockets.send(peer, wire.pack(message), payload)

    def _follow(self, roster: Roster) -> None:
        old, self._roster = self._roster, roster
        self._rank_of = {member: rank for rank, member in enumerate(roster.members) if member >= 0}
        self._io.begin_epoch(roster.local_sizes, roster.absent, roster.epoch, roster.members)
        if (old.servers, old.machine_addresses) != (roster.servers, roster.machine_addresses):
            root, self._placed_in = sockets.target_of(self._control.root)[0], roster.epoch
            self._move = moving_residuals.Move(self._config, self._io, old, roster, root, self._move)
        early, self._early_residuals = self._early_residuals, []
        for residual in early:
            self._take_residual(*residual)
        for key in [key for key in self._peers if key[0] not in self._rank_of]:
            peer = self._peers.pop(key)
            del self._hellos[peer]
            self._gate.forget(peer)
            self._sockets.forget(peer)
            if peer in self._regions:
                self._regions.pop(peer).close()
        self._weights = HeldWeights()  # the workers offer their copies in each epoch

    def _take_residual(self, peer: bytes, residual: Residual, payload: memoryview) -> None:
        is_early = residual.key == self._roster.key and residual.epoch > self._roster.epoch
        if is_early and len(self._early_residuals) < _MOST_EARLY_RESIDUALS:
            return self._early_residuals.append((peer, residual, payload))
        try:
            if (residual.key, residual.epoch) != (self._roster.key, self._placed_in):
                raise ProtocolError("the servers have changed again")
            moving_residuals.put(self._io, residual, payload)
            self._send(peer, Done(0))
        except ProtocolError as error:
            self._send(peer, wire.abort_for(error))

    def _receive(self, peer: bytes, header: memoryview, payload: memoryview) -> None:
        if peer not in self._hellos:
            return self._meet_stranger(peer, header, payload)
        rank = self._rank_of[self._hellos[peer].member]
        try:
            message = wire.unpack(header)
            if isinstance(message, Attached) and peer in self._regions:
                self._sockets.keep(peer, dials=False).attach(self._regions[peer].memory, is_server=True, sends=True)
            elif isinstance(message, Knock | Proof) and (answer := self._gate.answer(peer, message)):
                self._send(peer, answer)
            elif isinstance(message, Hello):  # again, after a dropped connection
                self._welcome(peer)
            elif isinstance(message, Seed | Change):
                self._hold_weights(rank, message, payload)
            else:
                raise ProtocolError(f"an unexpected {type(message).__name__} message")
        except ProtocolError as error:
            raise ProtocolError(f"server {self._roster.rank} refused a message from rank {rank}: {error}") from None

    def _hold_weights(self, rank: int, message: Seed | Change, payload: memoryview) -> None:
        if message.generation[-1:] == (self._roster.epoch,):
            for receiver, weights, values in self._weights.handle(rank, message, payload):
                if peer := self._peers.get((self._roster.members[receiver], 0)):
                    self._send(peer, weights, values)

    def _answer_clients(self, answers: list[Answer]) -> None:
        for peer, message, payload in answers:
            self._send(peer, message, payload)

    def _meet_stranger(self, peer: bytes, header: memoryview, payload: memoryview) -> None:
        """Whatever a stranger sends, the job goes on."""
        try:
            message = wire.unpack(header)
            if answer := self._gate.answer(peer, message):
                return self._send(peer, answer)
            if isinstance(message, ObjectRequest):
                return self._answer_clients(self._objects.handle(peer, message, payload))
            if isinstance(message, Residual):
                return self._take_residual(peer, message, payload)
            if self._standby.takes(peer, message, payload):
                return None
            if not isinstance(message, Hello) or message.key != self._roster.key:
                raise ProtocolError("the sender is not a member of this server's job")
            if not 0 <= message.connection < MAX_CONNECTIONS:
                raise ProtocolError(f"a worker may have at most {MAX_CONNECTIONS} connections to a server")
            if (message.member, message.connection) in self._peers or message.member not in self._rank_of:
                raise ProtocolError(f"member {message.member} is connected already, or no longer belongs to the job")
        except ProtocolError as error:
            return self._send(peer, self._gate.refuse(error))
        self._admit(peer, message)

    def _admit(self, peer: bytes, hello: Hello) -> None:
        self._hellos[peer], self._peers[hello.member, hello.connection] = hello, peer
        link = self._sockets.keep(peer, dials=False)
        if hello.same_host and not hello.connection and self._config.shared_memory:
            try:
                self._regions[peer] = OwnedRegion(_native.SHARED_REGION_BYTES)
                # Results take this way only once the worker has opened it.
                link.attach(self._regions[peer].memory, is_server=True, sends=False)
            except OSError as error:
                logger.info("no shared memory for rank %d (%s), so it uses TCP", self._rank_of[hello.member], error)
        link.admit(hello.member)
        self._welcome(peer)

    def _welcome(self, peer: bytes) -> None:
        region = self._regions.get(peer)
        self._send(peer, Welcome(region.reference if region else None))
