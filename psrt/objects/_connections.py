"""One thread's connections to the scheduler and the servers."""

import collections
import itertools
import os
import time
import weakref
from collections.abc import Callable, Iterable
from typing import NamedTuple

import zmq

from psrt.config import Config
from psrt.errors import PeerLostError, PeerTimeoutError, ProtocolError, PsrtError
from psrt.protocol import wire
from psrt.protocol.messages import Abort, Message
from psrt.protocol.object_messages import (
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
from psrt.transport import addresses, sockets
from psrt.transport.client_connection import ClientConnection

_WINDOW = 16  # pieces in flight to each server
_SILENCE_SECONDS = 0.5


class VanishedError(Exception):
    """An object was deleted or lost during the transfer."""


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
        self._scheduler = self._dial(None, "the scheduler", self._host, config.scheduler_port)

    def _dial(self, holder: Holder | None, role: str, address: str, port: int) -> ClientConnection:
        endpoint, service = sockets.tcp_endpoint(address, port), f"{role} at {addresses.host_port(address, port)}"
        try:
            link = ClientConnection(self._config, endpoint, service, self._config.heartbeat_timeout * 2, self._context)
        except PeerTimeoutError as error:
            raise PeerLostError(str(error)) from None
        return self._links.setdefault(holder, link)

    @property
    def usable(self) -> bool:
        if os.getpid() != self._pid or not self.close.alive:
            return False
        watch = self._scheduler.watch
        return not (watch.update() or watch.down_since)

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
        number = next(self._numbers)
        self._scheduler.send(request._replace(number=number))
        while True:
            try:  # the scheduler sends a sign of life several times a second to those who wait
                message, _ = self._scheduler.receive(self._config.heartbeat_timeout * 1.5)
                if self._scheduler.watch.update():
                    raise PeerTimeoutError(f"the connection to {self._scheduler.service} broke")
            except PsrtError as error:
                self.close()
                raise (PeerLostError(str(error)) if isinstance(error, PeerTimeoutError) else error) from None
            if isinstance(message, Found | Refusal) and message.number == number:
                return getattr(_unless_refused(message), "objects", ())
            if time.monotonic() >= deadline:
                return None

    def run(self, errands: Iterable[Errand], on_silence: Callable[[], bool]) -> None:
        """Keeps every server busy at once. `on_silence` says whether to go on waiting, or raises."""
        queued: dict[Holder, collections.deque[Errand]] = {}
        for errand in errands:
            queued.setdefault(errand.holder, collections.deque()).append(errand)
        sent: dict[Holder, dict[int, Errand]] = {holder: {} for holder in queued}
        heard = time.monotonic()
        while queued:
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
            # A server that reaches the scheduler over loopback is on the scheduler's host.
            beside = addresses.is_loopback(holder.address) and not addresses.is_loopback(self._host)
            try:
                link = self._dial(holder, "the server", self._host if beside else holder.address, holder.port)
            except PeerLostError:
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
