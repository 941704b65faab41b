"""Tells whatever listens at the job's first address where the scheduler is now: it may wake up, or be restarted."""

import contextlib
import threading

from psrt.config import Config
from psrt.errors import PeerLostError, PsrtError
from psrt.protocol.messages import Message
from psrt.protocol.succession import Succeeded
from psrt.transport import addresses, sockets
from psrt.transport.client_connection import ClientConnection

_PAUSE_SECONDS = 0.5


class Herald:
    """On a thread of its own, since a name may be slow to resolve."""

    def __init__(self, config: Config, news: Succeeded) -> None:
        self._config, self._news = config, news
        self._ended, self._last_words = threading.Event(), list[Message]()
        self.order_to_stop: PsrtError | None = None
        self._thread = threading.Thread(target=self._run, name="psrt-herald", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        config, patience = self._config, self._config.heartbeat_timeout
        context = sockets.new_context(config)
        while not self._ended.is_set():
            with contextlib.suppress(OSError, PsrtError):
                endpoint = sockets.tcp_endpoint(addresses.resolve(config.scheduler_host), config.scheduler_port)
                with ClientConnection(config, endpoint, "the first scheduler", patience, context) as root:
                    self._keep_telling(root)
            self._ended.wait(_PAUSE_SECONDS)
        context.term()

    def _keep_telling(self, root: ClientConnection) -> None:
        while not root.watch.update():
            root.send(self._news)
            try:
                root.receive(self._config.heartbeat_timeout)
            except PeerLostError as order:
                self.order_to_stop = order
                return
            if self._ended.wait(_PAUSE_SECONDS):
                for message in self._last_words:
                    root.send(message)
                    root.socket.linger = sockets.FAREWELL_MS
                return

    def close(self, *last_words: Message) -> None:
        self._last_words += last_words
        self._ended.set()
        self._thread.join(_PAUSE_SECONDS if last_words else 0)
