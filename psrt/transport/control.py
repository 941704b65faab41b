"""A worker's or server's way to the scheduler, whichever process that is."""

import collections
import contextlib
import select
import socket
import time
from collections.abc import Callable, Iterator

from psrt import _native
from psrt.config import Config
from psrt.consensus.clocks import Clocks
from psrt.consensus.follower import Dial, Follower
from psrt.consensus.replica import StandbyCopy
from psrt.errors import PsrtError, SetupError
from psrt.log import logger
from psrt.protocol import wire
from psrt.protocol.messages import (
    Abort,
    Goodbye,
    Message,
    Missing,
    Notice,
    Patience,
    Roster,
    StoreAnswer,
    StoreRequest,
    Waitlisted,
)
from psrt.transport import addresses, beacon, bulk, sockets
from psrt.transport.channel import Channel

FIRST_REMINDER_SECONDS = 10.0
REMINDER_SECONDS = 30.0
LOOK_SECONDS = 0.1  # call `receive` about this often, for it to mend the connection and notice a lost scheduler
_SEARCH_SECONDS = 1.0


class Control:
    def __init__(
        self, context: sockets.Context, config: Config, root: str, endpoint: str = "", copy: StandbyCopy | None = None
    ) -> None:
        """`root` is where the job began, and `endpoint` where the scheduler was last seen."""
        self._context, self._config, self._clocks, self.root = context, config, Clocks.of(config), root
        self.follower = Follower(sockets.new_identity(), self._clocks.vote, copy)
        self.own_server = Dial("", 0)  # how a server reaches itself
        self._io = _native.ControlIo(bulk.control_settings(config))
        self.descriptor = self._io.descriptor
        self._inbox: collections.deque[tuple[bytes, memoryview, memoryview]] = collections.deque()
        self._beacon: socket.socket | None = None
        self._key: beacon.Key | None = None
        self._next_look, self._next_search = 0.0, time.monotonic() + _SEARCH_SECONDS
        self._told_of_failure = False
        self.put_back: list[Message] = []  # for `receive` to yield again
        self._channel = self._open(endpoint or root)

    def _open(self, endpoint: str) -> Channel:
        service = f"the scheduler at {endpoint.removeprefix('tcp://')}" if endpoint[:3] == "tcp" else "local rank 0"
        return Channel(self._io.sockets, self._context, self._config, endpoint, self.follower.member, service)

    @property
    def endpoint(self) -> str:
        return self._channel.endpoint

    def send(self, message: Message) -> None:
        self.follower.say(message)
        self._flush()

    def _flush(self) -> None:
        outgoing, self.follower.outgoing = self.follower.outgoing, []
        for item in outgoing:
            if not isinstance(item, Dial):
                self._channel.send(item)
                continue
            address, port = addresses.seen_from(item.address, sockets.target_of(self.root)[0]), item.port
            if item.server == self.own_server.server >= 0:
                address = self.own_server.address
            if item.server < 0:  # it registers afresh
                self.follower.member, self._next_search = sockets.new_identity(), time.monotonic() + _SEARCH_SECONDS
            self._channel.dealer.close()
            self._channel = self._open(sockets.tcp_endpoint(address, port))

    def wait(self) -> None:
        poller = select.poll()
        poller.register(self.descriptor, select.POLLIN)
        poller.poll(sockets.milliseconds(LOOK_SECONDS))

    def receive(self) -> Iterator[Message]:
        """Raises once the job has failed, or the scheduler is gone and no server has taken over."""
        while self.put_back:
            yield self.put_back.pop(0)
        self._flush()  # a server's candidate may have cast its vote, and the old channel's news would cast another
        self._io.clear_wakeup()
        self._inbox += self._io.sockets.take_messages()
        now = time.monotonic()
        while self._inbox:
            name, header, number = self._inbox.popleft()
            if name == self._channel.name and (message := self._take(wire.unpack(header), number, now)) is not None:
                yield message
                if isinstance(message, Goodbye):
                    return
        if now >= self._next_look:
            self._next_look = now + LOOK_SECONDS / 2
            self._look(now)
        self._flush()

    def _take(self, message: Message, number: memoryview, now: float) -> Message | None:
        if self._channel.consumes(message, number, now):
            return None
        if isinstance(message, Abort):
            self._told_of_failure = True
            raise wire.error_from(message)
        term = self.follower.electorates.term
        is_for_member = self.follower.hear(message, now)
        self._flush()
        if self.follower.electorates.term != term:
            self._on_successor()
        if isinstance(message, Roster) and not self._key:
            self._key = beacon.Key(self.root, self._config, message.key)
        if isinstance(message, Patience):
            self._io.sockets.patience = message.seconds
        if isinstance(message, Notice):
            logger.warning("%s", message.text)
        return message if is_for_member and not isinstance(message, Notice) else None

    def _on_successor(self) -> None:
        if self._config.role == "worker" and not self._config.local_rank:
            logger.warning("the server at %s is the scheduler now", self.endpoint.removeprefix("tcp://"))
        if self._beacon:
            self._beacon.close()
        self._beacon = beacon.light_for_successor(self.root, self.endpoint)

    def _look(self, now: float) -> None:
        channel, follower = self._channel, self.follower
        channel.look(now)
        if channel.is_open and self._config.role == "worker" and not self._config.local_rank:
            channel.pulse.warn_of_silence(channel.service, self._io.sockets.patience)
        if channel.is_disowned:
            follower.lose(f"{channel.service} took this process for dead, or has been restarted", now)
        elif channel.pulse.has_exited:
            follower.lose(f"{channel.service} died", now, is_certain=True)
        elif follower.candidate:
            follower.tick(now)
        elif channel.is_open and channel.pulse.lost_seconds >= self._clocks.silence:
            follower.lose(f"{channel.service} died or became unreachable", now)
        elif not channel.is_open and now >= self._next_search:
            self._next_search = now + _SEARCH_SECONDS
            elsewhere = [found for found in (*beacon.successors(self.root), self.root) if found != self.endpoint]
            if elsewhere and not channel.dealer.connected:
                follower.start_over(Dial(*sockets.target_of(elsewhere[0])))

    def await_place(self, deadline: float, missing: str = "", on_turn: Callable[[], str] = str) -> Roster | Waitlisted:
        """`on_turn` is called meanwhile, and may say what is awaited instead of what is `missing`."""
        reminder = time.monotonic() + FIRST_REMINDER_SECONDS
        while True:
            try:
                for message in self.receive():
                    if isinstance(message, Roster | Waitlisted):
                        return message
                    if isinstance(message, Missing):
                        missing = message.text
            except PsrtError as error:
                raise SetupError(str(error)) from None
            now, awaited = time.monotonic(), on_turn() or missing or self._channel.service + self._channel.dealer.hint
            if now >= deadline:
                raise start_timeout(self._config.start_timeout, awaited)
            if now >= reminder:
                logger.warning("waiting for %s", awaited)
                reminder = now + REMINDER_SECONDS
            self.wait()

    def ask_store(self, request: StoreRequest, seconds: float) -> bytes | None:
        """While a newcomer waits, and nothing else reads this connection. None if `seconds` passed first."""
        deadline, later = time.monotonic() + seconds, list[Message]()
        self.send(request)
        try:
            while time.monotonic() < deadline:
                for message in self.receive():
                    if isinstance(message, StoreAnswer):
                        return message.value
                    later.append(message)
                self.wait()
            return None
        finally:
            self.put_back += later

    def close(self, error: PsrtError | None = None) -> None:
        """Passes on `error`, unless the scheduler knows of the failure already."""
        is_heard = bool(error) and not (self._told_of_failure or self.follower.candidate or self._is_lost)
        if error and is_heard:
            with contextlib.suppress(MemoryError):
                self.send(wire.abort_for(error))
            bulk.await_farewell([self._channel.dealer.link])
        self._channel.dealer.close(sockets.FAREWELL_MS if is_heard and self._channel.dealer.connected else 0)
        self._io.stop()
        if self._key:
            self._key.close()
        if self._beacon:
            self._beacon.close()

    @property
    def _is_lost(self) -> bool:
        return self._channel.pulse.lost_seconds >= self._clocks.silence or self._channel.is_disowned


def start_timeout(seconds: float, awaited: str) -> SetupError:
    return SetupError(f"gave up after {seconds:g} s (PSRT_START_TIMEOUT) of waiting for {awaited}")
