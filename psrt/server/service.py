"""The server's I/O loop and thread pool."""

import collections
import os
import socket
import time
from concurrent.futures import Future, ThreadPoolExecutor

import zmq

from psrt.config import Config
from psrt.errors import ProtocolError, PsrtError
from psrt.log import logger
from psrt.net import addresses, bulk, sockets, wire
from psrt.net.bulk import Channel
from psrt.net.control import Control
from psrt.net.messages import Attached, Goodbye, Hello, Push, Register, Roster, Welcome
from psrt.net.shared_memory import OwnedRegion
from psrt.net.topology import Topology
from psrt.server.folding import Delivery, elements_folded
from psrt.server.observer import Observer
from psrt.server.state import PushEvent, Reply, ServerState

_POOL_ELEMENTS = 1 << 19  # a smaller fold is over sooner than a hand-over to another thread and back
_MESSAGES_PER_TURN = 64


def serve(config: Config) -> None:
    """Returns when all workers have left. Raises if the job fails."""
    deadline = time.monotonic() + config.start_timeout
    scheduler = addresses.scheduler_address(config, deadline)
    address = addresses.advertised_address(config, scheduler)
    listener = addresses.server_listener(config, address)
    port = listener.getsockname()[1]
    context = sockets.new_context(config)
    router = sockets.data_socket(context, zmq.ROUTER)
    sockets.adopt(router, listener)
    control = Control(context, config, sockets.tcp_endpoint(scheduler, config.scheduler_port))
    failure = None
    try:
        identity = Register("server", config.machines, config.servers, socket.gethostname(), os.getpid(), address, port)
        roster = control.join(identity, deadline)
        logger.info("server %d listens on %s", roster.rank, addresses.host_port(address, port))
        _Server(config, roster, router, control).run()
    except PsrtError as error:
        failure = error
        raise
    finally:
        control.close(failure)
        router.close()
        context.term()


class _Server:
    def __init__(self, config: Config, roster: Roster, router: sockets.Socket, control: Control) -> None:
        self._config, self._roster, self._router, self._control = config, roster, router, control
        self._topology = Topology(roster.local_sizes)
        self._state = ServerState(self._topology, roster.epoch)
        self._rank_of: dict[bytes, int] = {}
        self._channels: dict[int, Channel] = {}
        self._regions: dict[int, OwnedRegion] = {}
        self._pool = ThreadPoolExecutor(config.server_threads, "psrt-fold")
        self._folded: collections.deque[Future[list[Delivery]]] = collections.deque()
        self._waker = sockets.Waker()
        self._observer = Observer(config, roster)

    def run(self) -> None:
        poller = zmq.Poller()
        for source in (self._router, self._waker.descriptor, *self._control.sockets):
            poller.register(source, zmq.POLLIN)
        try:
            while True:
                ready = dict(poller.poll())
                self._observer.report(self._control.send)  # the scheduler's pings wake an idle server
                if any(source in ready for source in self._control.sockets) and any(
                    isinstance(message, Goodbye) for message in self._control.receive()
                ):
                    return
                if self._waker.descriptor in ready:
                    self._waker.clear()
                for _ in range(_MESSAGES_PER_TURN):
                    self._deliver_folded()
                    if not sockets.readable(self._router):
                        break
                    self._receive(bulk.receive_frames(self._router))
        except MemoryError:
            raise PsrtError(f"server {self._roster.rank} ran out of memory") from None
        finally:
            self._pool.shutdown(cancel_futures=True)
            self._observer.close()
            self._waker.close()
            for region in self._regions.values():
                region.close()

    def _receive(self, frames: list[zmq.Frame]) -> None:
        peer, arrived = frames[0].bytes, time.monotonic()
        rank = self._rank_of.get(peer)
        if rank is None:
            return self._greet(peer, frames[1].bytes)
        try:
            message, payload = self._channels[rank].open(frames[1:])
            if isinstance(message, Attached) and rank in self._regions:
                return self._channels[rank].attach(self._regions[rank].memory)
            if not isinstance(message, Push):
                raise ProtocolError(f"an unexpected {type(message).__name__} message")
            actions = self._state.handle(PushEvent(rank, message, payload))
        except ProtocolError as error:
            raise ProtocolError(f"server {self._roster.rank} refused a message from rank {rank}: {error}") from None
        self._observer.on_push(rank, message, len(payload), arrived)
        for action in actions:
            if isinstance(action, Reply):
                self._fold(action)
            else:
                self._channels[action.rank].send(action.grant)

    def _greet(self, peer: bytes, frame: bytes) -> None:
        """Whatever a stranger sends, the job goes on."""
        channel = Channel(self._router, peer)
        try:
            hello = wire.unpack(frame)
            if not isinstance(hello, Hello) or hello.job != self._roster.job:
                raise ProtocolError("the sender is not a member of this server's job")
            if hello.rank in self._channels or not 0 <= hello.rank < self._topology.size:
                raise ProtocolError(f"rank {hello.rank} is connected already or does not exist")
        except ProtocolError as error:
            logger.warning("refused a message: %s", error)
            channel.send(wire.abort_for(error))
            return
        self._rank_of[peer], self._channels[hello.rank] = hello.rank, channel
        if hello.same_host and self._config.shared_memory:
            try:
                self._regions[hello.rank] = OwnedRegion(bulk.REGION_BYTES)
            except OSError as error:
                logger.info("no shared memory for rank %d (%s), so it uses TCP", hello.rank, error)
        region = self._regions.get(hello.rank)
        channel.send(Welcome(region.reference if region else None))

    def _fold(self, reply: Reply) -> None:
        run_folds = self._observer.folder()
        if elements_folded(reply) < _POOL_ELEMENTS:
            self._deliver(run_folds(reply))
        else:
            self._pool.submit(run_folds, reply).add_done_callback(self._on_folded)

    def _on_folded(self, future: Future[list[Delivery]]) -> None:
        self._folded.append(future)
        self._waker.wake()

    def _deliver_folded(self) -> None:
        while self._folded:
            self._deliver(self._folded.popleft().result())

    def _deliver(self, deliveries: list[Delivery]) -> None:
        self._observer.on_deliveries(deliveries)
        for rank, result, payload in deliveries:
            self._channels[rank].send(result, payload)
