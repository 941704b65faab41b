"""Who may connect. Each side proves that it holds the token by answering the other's challenge, so it is never sent."""

import hashlib
import hmac
import secrets
from collections.abc import Callable

from psrt.errors import SetupError
from psrt.log import logger
from psrt.protocol import wire
from psrt.protocol.messages import Admitted, Challenge, Knock, Message, Proof, Register
from psrt.protocol.object_messages import Alive, CatalogRequest, ObjectRequest
from psrt.protocol.progress import StatusRequest
from psrt.protocol.succession import Locate

_WARNINGS_LOGGED = 20
_FROM_OUTSIDE = Locate | StatusRequest | CatalogRequest | ObjectRequest | Alive
_CHOOSE_ONE = ": export the same one to the job when it starts, and to whatever comes later"
_CLOSED = f"the job has no PSRT_TOKEN, so it closed when its members had registered{_CHOOSE_ONE}"


def derived(token: str, purpose: str, subject: bytes = b"") -> bytes:
    return hmac.digest(token.encode(errors="surrogateescape"), f"psrt {purpose}:".encode() + subject, hashlib.sha256)


def with_token(variables: dict[str, str]) -> dict[str, str]:
    """For a launcher that starts every role itself."""
    return {**variables, "PSRT_TOKEN": variables.get("PSRT_TOKEN", "").strip() or secrets.token_hex(32)}


class Gate:
    """A service's side. It keeps nothing for a peer that has not proved itself.

    A job without a token closes when it starts. Its `key` then serves as one, for all but the members' own messages,
    which name a secret themselves.
    """

    def __init__(
        self,
        token: str,
        service: str,
        on_trust: Callable[[bytes], object] = bool,
        key: str = "",
        has_started: Callable[[], bool] = lambda: True,
    ) -> None:
        self._token, self._service, self._on_trust = token, service, on_trust
        self._key, self._has_started = "" if token else key, has_started
        self._secret = secrets.token_hex(16)
        self._trusted: set[bytes] = set()
        self._refusals = 0

    def answer(self, peer: bytes, message: Message) -> Message | None:
        """None for a message that may pass."""
        if isinstance(message, Knock | Proof):
            return self._check(peer, message)
        if peer in self._trusted:
            return None
        if self._token:
            return self.refuse(SetupError(f"{self._service} needs the job's PSRT_TOKEN{_CHOOSE_ONE}"))
        return self._refuse_if_closed() if isinstance(message, _FROM_OUTSIDE) else None

    def bars(self, registration: Register) -> Message | None:
        return None if hmac.compare_digest(registration.key.encode(), self._key.encode()) else self._refuse_if_closed()

    def _refuse_if_closed(self) -> Message | None:
        return self.refuse(SetupError(_CLOSED)) if self._key and self._has_started() else None

    def _check(self, peer: bytes, message: Knock | Proof) -> Message:
        token, challenge = self._token or self._key, derived(self._secret, "challenge", peer)
        if token and isinstance(message, Knock):
            return Challenge(challenge)
        if isinstance(message, Knock) or not hmac.compare_digest(message.answer, derived(token, "client", challenge)):
            mismatch = (
                "has another PSRT_TOKEN than the sender" if self._token else "has no PSRT_TOKEN, but the sender has"
            )
            return self.refuse(SetupError(f"{self._service} {mismatch}{_CHOOSE_ONE}"))
        self._trusted.add(peer)
        self._on_trust(peer)
        return Admitted(derived(token, "service", message.challenge))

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
