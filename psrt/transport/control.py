"""A worker's or server's connection to the scheduler."""

import contextlib
import time
from collections.abc import Iterator

import zmq

from psrt.config import Config
from psrt.errors import PeerLostError, PsrtError, SetupError
from psrt.log import logger
from psrt.protocol import wire
from psrt.protocol.messages import (
    Abort,
    Goodbye,
    Message,
    Missing,
    Notice,
    Ping,
    Roster,
    StoreAnswer,
    StoreRequest,
    Waitlisted,
)
from psrt.protocol.numbering import HEAL_SECONDS, Numbering
from psrt.transport import sockets
from psrt.transport.access import Handshake

FIRST_REMINDER_SECONDS = 10.0
REMINDER_SECONDS = 30.0
LOOK_SECONDS = 0.25  # call `receive` at least this often, for it to notice a lost scheduler


class Control:
    def __init__(self, context: sockets.Context, config: Config, endpoint: str) -> None:
        self._config, self.endpoint = config, endpoint
        self._scheduler = f"the scheduler at {endpoint.removeprefix('tcp://')}"
        if not endpoint.startswith("tcp://"):
            self._scheduler = "local rank 0"
        self.socket = sockets.control_socket(context, zmq.DEALER, config)
        self._watch = sockets.ConnectionWatch(self.socket, self._scheduler)
        self._numbering = Numbering()
        self._handshake = Handshake(config.token, self._scheduler, self._send_unnumbered, self._catch_up)
        self._told_of_failure = False
        self.put_back: list[Message] = []  # for `receive` to yield again
        sockets.connect(self.socket, endpoint)
        self._handshake.start()

    def _send_frames(self, frames: list[bytes]) -> None:
        with contextlib.suppress(zmq.Again):  # the connection is gone, which receive() reports
            self.socket.send_multipart(frames, sockets.NOBLOCK)

    def _send_unnumbered(self, message: Message) -> None:
        self._send_frames([wire.pack(message)])

    def _catch_up(self) -> None:
        for frames in self._numbering.unconfirmed():
            self._send_frames(frames)

    def send(self, message: Message) -> None:
        frames = self._numbering.numbered(wire.pack(message))
        if self._handshake.done:
            self._send_frames(frames)

    def receive(self) -> Iterator[Message]:
        """Raises once the job has failed or the scheduler is gone."""
        # Asked first, so that the scheduler's last words are read below.
        if self._watch.update():
            self._handshake.start()
        while self.put_back:
            yield self.put_back.pop(0)
        for frame, *number in sockets.drain(self.socket, most=1 << 30):
            message = wire.unpack(frame)
            if isinstance(message, Abort):
                self._told_of_failure = True
                raise wire.error_from(message)
            if self._handshake.consumes(message) or (number and not self._numbering.accepts(number[0])):
                continue
            if isinstance(message, Ping):
                self._on_ping(message)
            elif isinstance(message, Notice):
                logger.warning("%s", message.text)
            else:
                yield message
                if isinstance(message, Goodbye):
                    return
        since = self._watch.down_since
        if self._watch.has_connected and since and time.monotonic() - since > HEAL_SECONDS:
            self._told_of_failure = True
            raise PeerLostError(f"{self._scheduler} died or became unreachable")

    def _on_ping(self, ping: Ping) -> None:
        again, answer = self._numbering.on_ping(ping)
        for frames in again:
            self._send_frames(frames)
        if answer:
            self._send_unnumbered(answer)

    def await_place(self, deadline: float, admission: bool = False) -> Roster | Waitlisted:
        """After registering; or, with `admission`, after a newcomer has said that it is ready."""
        missing = "the running workers to call sync()" if admission else ""
        reminder = time.monotonic() + FIRST_REMINDER_SECONDS
        while True:
            zmq.select([self.socket], [], [], LOOK_SECONDS)
            try:
                for message in self.receive():
                    if isinstance(message, Roster | Waitlisted):
                        return message
                    if isinstance(message, Missing):
                        missing = message.text
            except PsrtError as error:
                raise SetupError(str(error)) from None
            now, awaited = time.monotonic(), missing or self._scheduler + self._watch.hint
            if now >= deadline:
                raise start_timeout(self._config.start_timeout, awaited)
            if now >= reminder:
                logger.warning("waiting for %s", awaited)
                reminder = now + REMINDER_SECONDS

    def ask_store(self, request: StoreRequest, seconds: float) -> bytes | None:
        """While a newcomer waits, and nothing else reads this socket. None if `seconds` passed first."""
        deadline = time.monotonic() + seconds
        self.send(request)
        while time.monotonic() < deadline:
            zmq.select([self.socket], [], [], LOOK_SECONDS)
            for message in self.receive():
                if isinstance(message, StoreAnswer):
                    return message.value
        return None

    def close(self, error: PsrtError | None = None) -> None:
        """Passes on `error`, unless the scheduler knows of the failure already."""
        if error and not self._told_of_failure:
            self.send(wire.abort_for(error))
        with contextlib.suppress(SetupError):
            self._watch.update()
        reachable = self._watch.down_since is None and not self._told_of_failure
        self._watch.close()
        self.socket.close(sockets.FAREWELL_MS if reachable else 0)


def start_timeout(seconds: float, awaited: str) -> SetupError:
    return SetupError(f"gave up after {seconds:g} s (PSRT_START_TIMEOUT) of waiting for {awaited}")
