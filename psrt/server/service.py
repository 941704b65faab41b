"""The server's I/O loop and thread pool."""

import collections
import functools
import os
import socket
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait

from psrt.config import Config
from psrt.errors import ProtocolError, PsrtError
from psrt.log import logger
from psrt.protocol import wire
from psrt.protocol.messages import (
    Attached,
    Goodbye,
    Hello,
    Knock,
    Message,
    Proof,
    Push,
    Register,
    Roster,
    Rostered,
    Welcome,
)
from psrt.protocol.object_messages import Drop, ObjectRequest
from psrt.protocol.pace_messages import Change, Seed
from psrt.protocol.topology import Topology
from psrt.server.folding import is_large
from psrt.server.held_weights import HeldWeights
from psrt.server.object_store import Answer, ObjectStore
from psrt.server.observer import Observer
from psrt.server.state import Delivery, PushEvent, Reply, ServerState
from psrt.transport import access, addresses, bulk, routers, sockets
from psrt.transport.bulk import Channel, Payload
from psrt.transport.control import LOOK_SECONDS, Control
from psrt.transport.poller import Poller
from psrt.transport.shared_memory import OwnedRegion


def serve(config: Config) -> None:
    """Returns when all workers have left. Raises if the job fails."""
    deadline = time.monotonic() + config.start_timeout
    scheduler = addresses.scheduler_address(config, deadline)
    address = addresses.advertised_address(config, scheduler)
    listener = addresses.server_listener(config, address)
    port = listener.getsockname()[1]
    access.warn_if_open(config, listener, "a server")
    context, poller = sockets.new_context(config), Poller()
    router = routers.serve_on(listener, context, config, poller)
    control = Control(context, config, sockets.tcp_endpoint(scheduler, config.scheduler_port))
    failure = None
    try:
        identity = Register("server", config.machines, config.servers, socket.gethostname(), os.getpid(), address, port)
        control.send(identity._replace(min_workers=config.min_workers))
        roster = control.await_place(deadline)
        assert isinstance(roster, Roster)
        logger.info("server %d listens on %s", roster.rank, addresses.host_port(address, port))
        _Server(config, roster, router, control).run(poller)
    except PsrtError as error:
        failure = error
        raise
    finally:
        control.close(failure)
        router.close()
        poller.close()
        context.term()


class _Server:
    def __init__(self, config: Config, roster: Roster, router: routers.Router, control: Control) -> None:
        self._config, self._roster, self._router, self._control = config, roster, router, control
        self._state = ServerState(Topology(roster.local_sizes), roster.epoch)
        self._weights, self._objects = HeldWeights(), ObjectStore(config.object_bytes)
        self._gate = access.Gate(config.token, f"server {roster.rank}")
        self._member_of: dict[bytes, int] = {}
        self._rank_of: dict[int, int] = {}  # these three by member
        self._channels: dict[int, Channel] = {}
        self._regions: dict[int, OwnedRegion] = {}
        self._folding: set[Future[list[Delivery]]] = set()
        self._pool = ThreadPoolExecutor(config.server_threads, "psrt-fold")
        self._folded: collections.deque[Future[list[Delivery]]] = collections.deque()
        self._waker = sockets.Waker()
        self._observer = Observer(config, roster)
        self._follow(roster)

    def run(self, poller: Poller) -> None:
        control, waker = self._control, self._waker
        poller.watch(control.socket, control)
        poller.watch(waker.descriptor, waker)
        next_look = 0.0
        try:
            while True:
                ready = poller.ready(LOOK_SECONDS)
                if control in ready or time.monotonic() >= next_look:
                    next_look = time.monotonic() + LOOK_SECONDS
                    if not self._look():
                        return
                for key in ready:
                    if key is waker:
                        waker.clear()
                    elif key is not control:
                        for peer, frames in self._router.receive(key):
                            self._receive(peer, frames)
                if self._folded:
                    self._deliver_folded()
        except MemoryError:
            raise PsrtError(f"server {self._roster.rank} ran out of memory") from None
        finally:
            self._pool.shutdown(cancel_futures=True)
            self._observer.close()
            self._waker.close()
            for region in self._regions.values():
                region.close()

    def _look(self) -> bool:
        """False once the job is over."""
        self._observer.report(self._control.send)
        self._router.look()
        for message in self._control.receive():
            if isinstance(message, Goodbye):
                return False
            if isinstance(message, Roster):
                self._follow(message)
            elif isinstance(message, Drop):
                self._answer_clients(self._objects.drop(message.key))
        return True

    def _channel_to(self, peer: bytes) -> Channel:
        return Channel(functools.partial(self._router.send, peer), peer)

    def _follow(self, roster: Roster) -> None:
        wait(self._folding)  # they write residuals that the new epoch may fold again
        placed_by = (self._roster.servers, self._roster.machine_addresses), (roster.servers, roster.machine_addresses)
        self._roster = roster
        self._rank_of = {member: rank for rank, member in enumerate(roster.members) if member >= 0}
        for member in self._channels.keys() - self._rank_of.keys():
            peer = self._channels.pop(member).peer or b""
            del self._member_of[peer]
            self._gate.forget(peer)
            if member in self._regions:
                self._regions.pop(member).close()
        topology = Topology(roster.local_sizes, roster.absent)
        self._state.begin_epoch(topology, roster.epoch, self._rank_of.values(), placed_by[0] != placed_by[1])
        self._weights = HeldWeights()  # the workers offer their copies in each epoch
        self._control.send(Rostered(roster.epoch))

    def _receive(self, peer: bytes, frames: list[memoryview]) -> None:
        arrived = time.monotonic()
        member = self._member_of.get(peer)
        if member is None:
            return self._meet_stranger(peer, frames)
        rank = self._rank_of[member]
        try:
            message, payload = self._channels[member].open(frames)
            if not isinstance(message, Push) and self._handle_aside(member, message, payload):
                return
            actions = self._state.handle(PushEvent(rank, message, payload))
        except ProtocolError as error:
            raise ProtocolError(f"server {self._roster.rank} refused a message from rank {rank}: {error}") from None
        if isinstance(message, Push):
            self._observer.on_push(rank, message, len(payload), arrived)
        for action in actions:
            if isinstance(action, Reply):
                self._fold(action)
            elif isinstance(action, Delivery):
                self._deliver([action])
            else:
                self._channels[self._roster.members[action.rank]].send(action.message)

    def _handle_aside(self, member: int, message: Message, payload: memoryview) -> bool:
        """Whether it was one of the messages that have nothing to do with rounds."""
        if isinstance(message, Attached) and member in self._regions:
            self._channels[member].attach(self._regions[member].memory)
        elif isinstance(message, Hello | Knock | Proof):  # again, after a dropped connection
            self._welcome(member)
        elif isinstance(message, Seed | Change):
            self._hold_weights(self._rank_of[member], message, payload)
        else:
            return False
        return True

    def _hold_weights(self, rank: int, message: Seed | Change, payload: memoryview) -> None:
        if message.generation[-1:] == (self._roster.epoch,):
            for receiver, weights, values in self._weights.handle(rank, message, payload):
                if channel := self._channels.get(self._roster.members[receiver]):
                    channel.send(weights, Payload(values))

    def _answer_clients(self, answers: list[Answer]) -> None:
        for peer, message, payload in answers:
            self._channel_to(peer).send(message, Payload(payload))

    def _meet_stranger(self, peer: bytes, frames: list[memoryview]) -> None:
        """Whatever a stranger sends, the job goes on."""
        channel = self._channel_to(peer)
        try:
            message = wire.unpack(frames[0])
            if answer := self._gate.answer(peer, message):
                channel.send(answer)
                return
            if isinstance(message, ObjectRequest):
                return self._answer_clients(self._objects.handle(peer, message, channel.open(frames)[1]))
            if not isinstance(message, Hello) or message.job != self._roster.job:
                raise ProtocolError("the sender is not a member of this server's job")
            if message.member in self._channels or message.member not in self._rank_of:
                raise ProtocolError(f"member {message.member} is connected already, or no longer belongs to the job")
        except ProtocolError as error:
            channel.send(self._gate.refuse(error))
            return
        member = message.member
        self._member_of[peer], self._channels[member] = member, channel
        if message.same_host and self._config.shared_memory:
            try:
                self._regions[member] = OwnedRegion(bulk.REGION_BYTES)
                channel.attach(self._regions[member].memory, sends=False)
            except OSError as error:
                logger.info("no shared memory for rank %d (%s), so it uses TCP", self._rank_of[member], error)
        self._welcome(member)

    def _welcome(self, member: int) -> None:
        region = self._regions.get(member)
        self._channels[member].send(Welcome(region.reference if region else None))

    def _fold(self, reply: Reply) -> None:
        run_folds = self._observer.folder()
        if not is_large(reply):
            self._deliver(run_folds(reply))
        else:
            self._folding.add(future := self._pool.submit(run_folds, reply))
            future.add_done_callback(self._on_folded)

    def _on_folded(self, future: Future[list[Delivery]]) -> None:
        self._folded.append(future)
        self._waker.wake()

    def _deliver_folded(self) -> None:
        while self._folded:
            self._folding.remove(future := self._folded.popleft())
            self._deliver(future.result())

    def _deliver(self, deliveries: list[Delivery]) -> None:
        self._observer.on_deliveries(deliveries)
        for delivery in deliveries:
            payload = Payload(delivery.payload)
            for rank, result in self._state.address(delivery):
                self._channels[self._roster.members[rank]].send(result, payload)
