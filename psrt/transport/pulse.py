"""A peer is lost when it has not answered for PS_HEARTBEAT_TIMEOUT.

Under a script's own timeout, only a closed connection counts at first: the kernel closes those of a process that has
ended, and an outage closes none.
"""

import functools
import os
from pathlib import Path

from psrt import _native
from psrt.consensus.clocks import Clocks
from psrt.log import logger

_LONGEST_LOOK_SECONDS = 0.5  # a thread that was kept from asking must not blame its peer
_LAST_WORDS_SECONDS = 0.2
_WARNING_SECONDS = 60.0


@functools.cache
def host_identity() -> str:
    """Equal for processes that can see each other, and share memory and loopback. Host names prove neither."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    namespaces = (os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "pid", "user"))
    return " ".join([boot, *namespaces, str(os.getuid())])


def has_exited(host: str, pid: int) -> bool:
    """Only a process of this host can be seen to."""
    if host != host_identity() or not 0 < pid < 1 << 31:
        return False
    try:
        os.kill(pid, 0)
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] == b"Z"
    except OSError as error:
        return isinstance(error, ProcessLookupError)


class Pulse:
    """The peer's I/O thread returns the echoes, so one that holds the GIL is late, not dead."""

    def __init__(self, link: _native.Link, clocks: Clocks, now: float) -> None:
        self._link, self._clocks = link, clocks
        self.process = "", 0
        self.silent_seconds = self._excused_seconds = self._next_warning = 0.0
        self.is_blocked = False  # a message is missing, so small ones that get through prove nothing
        self._echoes, self._looked, self._heard, self._next_echo = link.echoes, now, now, now
        self._exited_at: float | None = None

    def beat(self, now: float) -> None:
        if not self.is_blocked:
            self.silent_seconds = self._excused_seconds = self._next_warning = 0.0
            self._heard = now

    @property
    def lost_seconds(self) -> float:
        """The part of its silence that counts against it."""
        return self.silent_seconds - self._excused_seconds

    def warn_of_silence(self, peer: str, patience: float) -> None:
        if self._excused_seconds >= self._clocks.timeout + self._next_warning:
            self._next_warning += _WARNING_SECONDS
            logger.warning(
                "%s has been silent for %.0f s; waiting for up to %g s, the script's own timeout",
                peer, self.silent_seconds, patience,
            )  # fmt: skip

    def look(self, now: float, patience: float, asks: bool = True) -> bool:
        """Call it several times a second, with no `patience` if the connection is closed. True once an interval."""
        elapsed = min(now - self._looked, _LONGEST_LOOK_SECONDS)
        self.silent_seconds += elapsed
        if self._excused_seconds < patience - self._clocks.silence:
            self._excused_seconds += elapsed
        before, self._echoes, self._looked = self._echoes, self._link.echoes, now
        if self._echoes > before:
            self.beat(now)
        is_doubtful = not self._link.up or self.silent_seconds > self._clocks.interval + _LONGEST_LOOK_SECONDS
        # After a longer silence it may have followed another scheduler before it ended.
        is_fresh = now - self._heard < self._clocks.timeout
        if self._exited_at is None and is_doubtful and is_fresh and has_exited(*self.process):
            self._exited_at = now
        if now < self._next_echo or not (asks and self._link.up):
            return False
        self._next_echo = now + self._clocks.interval
        self._link.ask_for_echo(0)
        return True

    @property
    def has_exited(self) -> bool:
        return self._exited_at is not None and self._looked - self._exited_at >= _LAST_WORDS_SECONDS
