"""A worker's or server's connection to the scheduler."""

import contextlib
import time
from collections.abc import Iterator

import zmq

from psrt.config import Config
from psrt.errors import PeerLostError, PsrtError, SetupError
from psrt.log import logger
from psrt.net import sockets, wire
from psrt.net.messages import Abort, Goodbye, Message, Missing, Notice, Ping, Register, Roster

FIRST_REMINDER_SECONDS = 10.0
REMINDER_SECONDS = 30.0


class Control:
    def __init__(self, context: sockets.Context, config: Config, endpoint: str) -> None:
        self._config, self.endpoint = config, endpoint
        self._scheduler = f"the scheduler at {endpoint.removeprefix('tcp://')}"
        if not endpoint.startswith("tcp://"):
            self._scheduler = "local rank 0"
        self._socket = sockets.control_socket(context, zmq.DEALER, config)
        self._watch = sockets.ConnectionWatch(self._socket)
        self._told_of_failure = False
        self.sockets = (self._socket, self._watch.socket)
        sockets.connect(self._socket, endpoint)

    def send(self, message: Message) -> None:
        with contextlib.suppress(zmq.Again):  # the connection is gone, which receive() reports
            self._socket.send(wire.pack(message), sockets.NOBLOCK)

    def receive(self) -> Iterator[Message]:
        """Raises once the job has failed or the scheduler is gone."""
        lost = self._watch.lost()  # asked first, so that the scheduler's last words are read below
        while sockets.readable(self._socket):
            message = wire.unpack(self._socket.recv())
            if isinstance(message, Abort):
                self._told_of_failure = True
                raise wire.error_from(message)
            if isinstance(message, Notice):
                logger.warning("%s", message.text)
            elif not isinstance(message, Ping):
                yield message
                if isinstance(message, Goodbye):
                    return
        if lost:
            self._told_of_failure = True
            raise PeerLostError(f"{self._scheduler} died or became unreachable")

    def wait(self, seconds: float) -> None:
        zmq.select(list(self.sockets), [], [], max(seconds, 0))

    def join(self, registration: Register, deadline: float) -> Roster:
        self.send(registration)
        missing = ""
        reminder = time.monotonic() + FIRST_REMINDER_SECONDS
        while True:
            self.wait(min(deadline, reminder) - time.monotonic())
            try:
                for message in self.receive():
                    if isinstance(message, Roster):
                        return message
                    if isinstance(message, Missing):
                        missing = message.text
            except PsrtError as error:
                raise SetupError(str(error)) from None
            now, awaited = time.monotonic(), missing or self._scheduler
            if now >= deadline:
                raise start_timeout(self._config.start_timeout, awaited)
            if now >= reminder:
                logger.warning("waiting for %s", awaited)
                reminder = now + REMINDER_SECONDS

    def close(self, error: PsrtError | None = None) -> None:
        """Passes on `error`, unless the scheduler knows of the failure already."""
        if error and not self._told_of_failure:
            self.send(wire.abort_for(error))
        reachable = not self._watch.lost() and self._watch.connected and not self._told_of_failure
        self._watch.close()
        self._socket.close(sockets.FAREWELL_MS if reachable else 0)


def start_timeout(seconds: float, awaited: str) -> SetupError:
    return SetupError(f"gave up after {seconds:g} s (PSRT_START_TIMEOUT) of waiting for {awaited}")
