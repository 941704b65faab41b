"""How the ranks of another launcher tell each other things before psrt runs: through a torch store."""

import datetime
import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, cast

import torch.distributed as dist

from psrt.config import Config
from psrt.errors import SetupError
from psrt.foreign_launchers import Launch
from psrt.log import listing, logger
from psrt.torch import _compat
from psrt.transport import addresses
from psrt.transport.control import FIRST_REMINDER_SECONDS, REMINDER_SECONDS, start_timeout

WITHOUT_EXEC = "is `-m psrt exec` in the command on every host?"
_LOOK_AGAIN_SECONDS = 0.02  # a store can only block on keys that are absent, and stale ones are present
_DIAL_SECONDS = 5.0
_REDIAL_SECONDS = 0.2


def _wait_for(look: Callable[[], str], seconds: float, pause: float, abandoned: threading.Event) -> None:
    """`look` says who is still missing."""
    deadline, reminder = time.monotonic() + seconds, time.monotonic() + FIRST_REMINDER_SECONDS
    while missing := look():
        if time.monotonic() >= deadline:
            raise start_timeout(seconds, missing)
        if time.monotonic() >= reminder:
            logger.warning("waiting for %s", missing)
            reminder += REMINDER_SECONDS
        if abandoned.wait(pause):
            raise SetupError(f"stopped waiting for {missing}")


def open_store(launch: Launch, config: Config) -> dist.Store:
    where = f"{addresses.host_port(launch.host, launch.port)} (set MASTER_ADDR and MASTER_PORT to change that)"
    serves = launch.rank == 0 and not launch.serves_store

    def missing() -> str:
        try:
            socket.create_connection((launch.host, launch.port), min(_DIAL_SECONDS, config.start_timeout)).close()
        except OSError as error:
            return f"rank 0 at {where}: {error.strerror or error}"
        return ""

    if not serves:  # torch would wait in silence, for twice as long as it is told, and then print C++ stacks
        _wait_for(missing, config.start_timeout, _REDIAL_SECONDS, threading.Event())
    try:
        return dist.TCPStore(
            launch.host,
            launch.port,
            is_master=serves,
            timeout=datetime.timedelta(seconds=config.start_timeout),
            wait_for_workers=False,
            multi_tenant=True,
        )
    except dist.DistError as error:
        raise SetupError(
            f"rank {launch.rank} cannot meet the others at {where}: {str(error).splitlines()[0]}"
        ) from None


class Meeting:
    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self.store, self.rank, self.size, self._innermost = store, rank, size, _compat.innermost(store)
        self.host = str(self._innermost.host) if isinstance(self._innermost, dist.TCPStore) else socket.gethostname()
        self.abandoned = threading.Event()
        self._store, self.attempt = dist.PrefixStore("psrt", store), ""

    def _watch(self, look: Callable[[], str], seconds: float) -> None:
        try:
            _wait_for(look, seconds, _LOOK_AGAIN_SECONDS, self.abandoned)
        except dist.DistError as error:
            raise SetupError(f"lost the launcher's store at {self.host}: {str(error).splitlines()[0]}") from None

    def _collect(self, step: str, own: Any, seconds: float, awaited: str) -> list[Any]:
        """On rank 0."""
        values, absent = {0: own}, set(range(1, self.size))

        def missing() -> str:
            for rank in [rank for rank in absent if self._store.check([f"{self.attempt}/{step}/{rank}"])]:
                values[rank] = json.loads(self._store.get(f"{self.attempt}/{step}/{rank}"))
                absent.remove(rank)
            return f"{listing('rank', absent)} to {awaited}" if absent else ""

        self._watch(missing, seconds)
        return [values[rank] for rank in range(self.size)]

    def convene(self, secret: str, seconds: float) -> str:
        """Returns rank 0's `secret`, which each rank takes out of the store as it reads it.

        The store may hold an earlier attempt's keys, and restart counts differ between nodes. Nonces do not.
        """
        nonce = secrets.token_hex(8)
        self._store.delete_key(nonce)  # so that a store that cannot fails alike on all ranks
        if self.rank == 0:
            if isinstance(self._innermost, dist.FileStore):  # its file keeps what is deleted
                os.chmod(cast(Any, self._innermost).path, 0o600)
            self.attempt = nonce
            self._store.set("attempt", nonce)
            for other in self._collect("nonce", nonce, seconds, f"start psrt; {WITHOUT_EXEC}")[1:]:
                self._store.set(f"{other}/admitted", f"{nonce} {secret}")
            return secret

        def missing() -> str:
            if self._store.check([f"{nonce}/admitted"]):
                return ""
            if not self._store.check(["attempt"]):
                return f"rank 0 to start psrt; {WITHOUT_EXEC}"
            self._store.set(f"{self._store.get('attempt').decode()}/nonce/{self.rank}", json.dumps(nonce))
            return f"the other ranks to start psrt, whom rank 0's log names; {WITHOUT_EXEC}"

        self._watch(missing, seconds)
        self.attempt, _, secret = self._store.get(f"{nonce}/admitted").decode().partition(" ")
        self._store.delete_key(f"{nonce}/admitted")
        return secret

    def share(self, step: str, own: Any, seconds: float) -> list[Any]:
        """Every rank's value, as JSON carries it."""
        key = f"{self.attempt}/{step}"
        if self.rank == 0:
            self._store.set(key, json.dumps(self._collect(step, own, seconds, f"tell their {step}")))
        else:
            self._store.set(f"{key}/{self.rank}", json.dumps(own))
            self._watch(lambda: "" if self._store.check([key]) else f"the other ranks to tell their {step}", seconds)
        values: list[Any] = json.loads(self._store.get(key))
        return values
