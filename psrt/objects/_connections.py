"""One thread's connections to the scheduler and the servers."""

import collections
import contextlib
import itertools
import os
import time
import weakref
from collections.abc import Callable, Iterable
from typing import NamedTuple

import zmq

from psrt.config import Config
from psrt.consensus.clocks import Clocks
from psrt.errors import PeerLostError, PeerTimeoutError, ProtocolError, PsrtError, SetupError
from psrt.protocol import wire
from psrt.protocol.messages import Abort, Message
from psrt.protocol.object_messages import (
    Alive,
    CatalogRequest,
    Done,
    Find,
    Found,
    Holder,
    ObjectRequest,
    Refusal,
    Stored,
    Vanished,
)
from psrt.protocol.succession import Locate, Location
from psrt.transport import addresses, sockets
from psrt.transport.client_connection import ClientConnection
from psrt.transport.locator import Locator

_WINDOW = 16  # pieces in flight to each server
_SILENCE_SECONDS = 0.5


class VanishedError(Exception):
    """An object was deleted or lost during the transfer."""


class _SchedulerLostError(Exception):
    pass


class Errand(NamedTuple):
    holder: Holder
    request: ObjectRequest
    payload: memoryview
    result: memoryview | None = None


def _close(pid: int, context: sockets.Context, links: dict[Holder | None, ClientConnection]) -> None:
    if os.getpid() == pid:  # a forked child must leave its parent's sockets alone
        while links:
            links.popitem()[1].close()
        context.term()


def _unless_refused(message: Message) -> Message:
    if isinstance(message, Refusal):
        raise wire.error_from(Abort(message.error, message.text))
    return message


class Connections:
    def __init__(self, config: Config) -> None:
        self._config, self._pid, self._numbers = config, os.getpid(), itertools.count(1)
        self._host = addresses.scheduler_address(config, time.monotonic() + config.start_timeout)
        self._context = sockets.new_context(config)
        self._links: dict[Holder | None, ClientConnection] = {}
        self.close = weakref.finalize(self, _close, self._pid, self._context, self._links)
        self._clocks, self.searches = Clocks.of(config), 0
        self._locator = Locator(config, sockets.tcp_endpoint(self._host, config.scheduler_port), self._context)
        self._next_alive = self._next_location = 0.0
        self._find_scheduler()

    def _find_scheduler(self) -> None:
        if None in self._links:
            self._links.pop(None).close()
        self.searches += 1
        seconds = self._clocks.succession if self._locator.standbys else 2 * self._clocks.timeout
        try:
            self._scheduler = self._links[None] = self._locator.connect(seconds)
        except PsrtError as error:
            self.close()
            raise (PeerLostError(str(error)) if isinstance(error, PeerTimeoutError) else error) from None

    def _dial(self, holder: Holder) -> ClientConnection:
        address = addresses.seen_from(holder.address, self._host)
        service = f"the server at {addresses.host_port(address, holder.port)}"
        endpoint, seconds = sockets.tcp_endpoint(address, holder.port), self._clocks.timeout
        connection = ClientConnection(self._locator.config, endpoint, service, seconds, self._context)
        return self._links.setdefault(holder, connection)

    @property
    def usable(self) -> bool:
        return os.getpid() == self._pid and self.close.alive

    def _keep_in_touch(self) -> None:
        if (now := time.monotonic()) >= self._next_alive:
            self._next_alive = now + self._clocks.interval
            self._scheduler.send(Alive())
        if now >= self._next_location:  # the standbys change with the servers
            self._next_location = now + (self._clocks.timeout if self._locator.standbys else _SILENCE_SECONDS)
            self._scheduler.send(Locate())

    def ask(self, request: CatalogRequest) -> tuple[Stored, ...]:
        found = self._ask(request, time.monotonic() + self._config.start_timeout)
        if found is None:
            self.close()
            raise PeerTimeoutError(f"the job has not started after {self._config.start_timeout:g} s")
        return found

    def find(self, request: Find, deadline: float) -> tuple[Stored, ...]:
        """After the deadline, returns those that are ready, however few."""
        found = self._ask(request, deadline)
        return self.ask(request._replace(waits=False)) if found is None else found

    def _ask(self, request: CatalogRequest, deadline: float) -> tuple[Stored, ...] | None:
        """Asking twice does no harm."""
        request = request._replace(number=next(self._numbers))
        while True:
            with contextlib.suppress(_SchedulerLostError):
                return self._ask_once(request, deadline)
            self._find_scheduler()

    def _ask_once(self, request: CatalogRequest, deadline: float) -> tuple[Stored, ...] | None:
        scheduler, heard = self._scheduler, time.monotonic()
        scheduler.send(request)
        while not (scheduler.watch.update() or scheduler.watch.down_since):
            self._keep_in_touch()
            # The scheduler sends a sign of life several times a second to those who wait.
            if not scheduler.socket.poll(sockets.milliseconds(_SILENCE_SECONDS)):
                message: Message | None = None
            else:
                try:
                    message = scheduler.receive(0)[0]
                except SetupError:  # from a scheduler that has been restarted, and wants the token again
                    break
            if isinstance(message, Location):
                self._locator.note(message)
                if message.address:
                    break
            elif isinstance(message, Found | Refusal):
                heard = time.monotonic()
                if message.number == request.number:
                    return getattr(_unless_refused(message), "objects", ())
                if heard >= deadline:
                    return None
            if time.monotonic() - heard > self._clocks.silence:
                break
        raise _SchedulerLostError

    def run(self, errands: Iterable[Errand], on_silence: Callable[[], bool]) -> None:
        """Keeps every server busy at once. `on_silence` says whether to go on waiting, or raises."""
        queued: dict[Holder, collections.deque[Errand]] = {}
        for errand in errands:
            queued.setdefault(errand.holder, collections.deque()).append(errand)
        sent: dict[Holder, dict[int, Errand]] = {holder: {} for holder in queued}
        heard = time.monotonic()
        while queued:
            self._keep_in_touch()
            for holder in queued:
                self._send(holder, queued[holder], sent[holder])
            links = {self._links[holder].socket: holder for holder in queued if holder in self._links}
            answering = zmq.select(list(links), [], [], _SILENCE_SECONDS)[0] if links else []
            for socket in answering:
                self._receive(self._links[links[socket]], sent[links[socket]])
                heard = time.monotonic()
            queued = {holder: waiting for holder, waiting in queued.items() if waiting or sent[holder]}
            if not answering and not on_silence():
                return
            if time.monotonic() - heard > self._config.timeout:
                silent = ", ".join(addresses.host_port(holder.address, holder.port) for holder in queued)
                raise PeerTimeoutError(f"no answer from {silent} in {self._config.timeout:g} s (PSRT_TIMEOUT)")

    def _send(self, holder: Holder, queued: collections.deque[Errand], sent: dict[int, Errand]) -> None:
        link = self._links.get(holder)
        if link and link.watch.update():  # messages may have been lost, and repeating them is harmless
            queued.extendleft(sent.values())
            sent.clear()
            link.close()
            del self._links[holder]
            link = None
        if link is None:
            try:
                link = self._dial(holder)
            except PeerTimeoutError:
                return
        while queued and len(sent) < _WINDOW:
            number, errand = next(self._numbers), queued.popleft()
            sent[number] = errand
            link.send(errand.request._replace(number=number), errand.payload)

    def _receive(self, link: ClientConnection, sent: dict[int, Errand]) -> None:
        while sockets.readable(link.socket):
            message, payload = link.receive(0)
            if isinstance(message, Done | Vanished | Refusal) and (errand := sent.pop(message.number, None)):
                if isinstance(_unless_refused(message), Vanished):
                    raise VanishedError
                if errand.result is not None:
                    if len(payload) != len(errand.result):
                        raise ProtocolError(f"{link.service} sent a piece of the wrong length")
                    errand.result[:] = payload
