"""How a process that is no member finds the scheduler, whichever process that is by now."""

import contextlib
import itertools
import time

from psrt.config import Config
from psrt.errors import PeerTimeoutError, ProtocolError, SetupError
from psrt.protocol.succession import Locate, Location
from psrt.transport import addresses, beacon, sockets
from psrt.transport.client_connection import ClientConnection

_FIRST_PATIENCE_SECONDS = 0.5


class Locator:
    def __init__(self, config: Config, root: str, context: sockets.Context | None = None) -> None:
        """`root` is where the job began, or any of its servers."""
        self._given, self.root, self._context = config, root, context
        self.config = config  # with the token that lets it in
        self._identity, self._last = sockets.new_identity(), root
        self.standbys: list[str] = []

    def _endpoint(self, address: str, port: int) -> str:
        return sockets.tcp_endpoint(addresses.seen_from(address, sockets.target_of(self.root)[0]), port)

    def note(self, location: Location) -> None:
        self.standbys = [self._endpoint(s.address, s.port) for s in location.standbys] or self.standbys
        if location.address:
            self._last = self._endpoint(location.address, location.port)

    def connect(self, seconds: float) -> ClientConnection:
        """Raises PeerTimeoutError after `seconds`."""
        deadline = time.monotonic() + seconds
        failure = PeerTimeoutError(f"the scheduler at {self.root.removeprefix('tcp://')} did not answer")
        for attempt in itertools.count(1):
            places = [*beacon.successors(self.root), self._last, self.root, *self.standbys]
            for endpoint in dict.fromkeys(places):
                if (left := deadline - time.monotonic()) <= 0:
                    raise failure
                try:
                    if connection := self._ask(endpoint, min(left, attempt * _FIRST_PATIENCE_SECONDS)):
                        return connection
                except PeerTimeoutError as error:
                    failure = error if endpoint == self.root else failure
                except SetupError:
                    if not self._has_new_key():
                        raise
        raise AssertionError

    def _has_new_key(self) -> bool:
        """As when the job has started since this process dialled."""
        return self.config != beacon.with_owners_key(self._given, self.root)

    def _ask(self, endpoint: str, seconds: float) -> ClientConnection | None:
        service = f"the scheduler at {endpoint.removeprefix('tcp://')}"
        self.config = beacon.with_owners_key(self._given, self.root)
        with contextlib.ExitStack() as cleanup:
            connection = ClientConnection(self.config, endpoint, service, seconds, self._context, self._identity)
            cleanup.enter_context(connection).send(Locate())
            while not isinstance(answer := connection.receive(seconds)[0], Location):
                if not hasattr(answer, "number"):  # or it answers what an earlier connection asked
                    raise ProtocolError(f"{endpoint} answered with a {type(answer).__name__}, so it is no scheduler")
            self.note(answer)
            if answer.address or self._has_new_key():
                return None
            self._last = endpoint
            cleanup.pop_all()
            return connection
