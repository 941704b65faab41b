"""Who may connect. Each side proves that it holds the token by answering the other's challenge, so it is never sent."""

import hashlib
import hmac
import secrets
import socket
from collections.abc import Callable

from psrt.config import Config
from psrt.errors import SetupError
from psrt.log import logger
from psrt.protocol import wire
from psrt.protocol.messages import Admitted, Challenge, Knock, Message, Proof
from psrt.transport import addresses

_WARNINGS_LOGGED = 20


def derived(token: str, purpose: str, subject: bytes = b"") -> bytes:
    return hmac.digest(token.encode(errors="surrogateescape"), f"psrt {purpose}:".encode() + subject, hashlib.sha256)


def with_token(variables: dict[str, str]) -> dict[str, str]:
    """For a launcher that starts every role itself."""
    return {**variables, "PSRT_TOKEN": variables.get("PSRT_TOKEN", "").strip() or secrets.token_hex(32)}


def warn_if_open(config: Config, listener: socket.socket, service: str) -> None:
    address, port = ("localhost", 0) if listener.family == socket.AF_UNIX else listener.getsockname()[:2]
    if not config.token and not addresses.is_loopback(address):
        where = addresses.host_port(address, port)
        logger.warning(
            "%s listens on %s, open to anyone who can reach it: set PSRT_TOKEN on every role", service, where
        )


class Gate:
    """A service's side. It keeps nothing for a peer that has not proved itself."""

    def __init__(self, token: str, service: str, on_trust: Callable[[bytes], object] = bool) -> None:
        self._token, self._service, self._on_trust = token, service, on_trust
        self._secret = secrets.token_hex(16)
        self._trusted: set[bytes] = set()
        self._refusals = 0

    def answer(self, peer: bytes, message: Message) -> Message | None:
        """None for a message that may pass."""
        if not self._token:
            return (
                self.refuse(SetupError(f"{self._service} has no PSRT_TOKEN, but the sender has"))
                if isinstance(message, Knock)
                else None
            )
        challenge = derived(self._secret, "challenge", peer)
        if isinstance(message, Knock):
            return Challenge(challenge)
        if isinstance(message, Proof):
            if not hmac.compare_digest(message.answer, derived(self._token, "client", challenge)):
                return self.refuse(SetupError(f"{self._service} has another PSRT_TOKEN than the sender"))
            self._trusted.add(peer)
            self._on_trust(peer)
            return Admitted(derived(self._token, "service", message.challenge))
        return None if peer in self._trusted else self.refuse(SetupError(f"{self._service} needs the job's PSRT_TOKEN"))

    def refuse(self, error: Exception) -> Message:
        self._refusals += 1
        if self._refusals <= _WARNINGS_LOGGED or self._refusals.bit_count() == 1:
            logger.warning("refused a message (number %d): %s", self._refusals, error)
        return wire.abort_for(error)

    def forget(self, peer: bytes) -> None:
        self._trusted.discard(peer)


class Handshake:
    """A client's side. `then` runs once the service has been checked, at once if there is no token."""

    def __init__(self, token: str, service: str, send: Callable[[Message], object], then: Callable[[], object]) -> None:
        self._token, self._service, self._send, self._then = token, service, send, then
        self._challenge = secrets.token_bytes(32)
        self.done = not token

    def start(self) -> None:
        """Call it again after a dropped connection."""
        self.done = not self._token
        self._then() if self.done else self._send(Knock())

    def consumes(self, message: Message) -> bool:
        if isinstance(message, Challenge):
            self._send(Proof(derived(self._token, "client", message.challenge), self._challenge))
        elif isinstance(message, Admitted):
            if not hmac.compare_digest(message.answer, derived(self._token, "service", self._challenge)):
                raise SetupError(f"{self._service} does not hold this job's PSRT_TOKEN")
            self.done = True
            self._then()
        else:
            return not self.done
        return True
