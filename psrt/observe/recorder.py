"""Writes one process's trace: a Chrome trace file, one event a line, that is whole after every flush."""

import collections
import contextlib
import json
import os
import socket
import threading
import time
from pathlib import Path
from typing import Any, BinaryIO

from psrt.log import logger

TRACE_VERSION = 1
FILE_NAME = "comm.json"
# Who starts the servers: the user, one by one or from a hostfile; the user, on this host; or the ranks themselves.
ROLES, ONE_HOST, ANOTHER_LAUNCHER = "roles", "one host", "another"
_MAX_EVENTS = 1_000_000  # a job that never counts a step would otherwise fill the disk
_TAIL = b"\n]}\n"


def clock_identity() -> str:
    """Equal for processes that read the same monotonic clock."""
    try:
        identity = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()
    with contextlib.suppress(OSError):
        identity += " " + os.readlink("/proc/self/ns/time")
    return identity


class Recorder:
    """Any thread may call it. A trace that cannot be written costs a warning, never the job."""

    def __init__(self, directory: str, job: str, role: str, rank: int, **facts: Any) -> None:
        self.path = Path(directory).expanduser() / (f"server-{rank}" if role == "server" else str(rank)) / FILE_NAME
        self._rank = rank
        self._events: collections.deque[tuple[str, float, float, dict[str, Any]]] = collections.deque()
        self._room = _MAX_EVENTS
        self._lock = threading.Lock()
        self._file: BinaryIO | None = None
        header = {
            "version": TRACE_VERSION, "job": job, "role": role, "rank": rank, "host": socket.gethostname(),
            "clock": clock_identity(), "started": time.monotonic(), "started_unix": time.time(), **facts,
        }  # fmt: skip
        name = {"name": "process_name", "ph": "M", "pid": rank, "args": {"name": f"{role} {rank}"}}
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self.path.open("wb")
        except OSError as error:
            self._give_up(error)
        self._write(f'{{"psrt": {json.dumps(header)}, "displayTimeUnit": "ms", "traceEvents": [\n{json.dumps(name)}')

    def record(self, stage: str, start: float, end: float, **details: Any) -> None:
        """The times are `time.monotonic()`'s."""
        if self._room > 0:
            self._room -= 1
            self._events.append((stage, start, end, details))

    def flush(self) -> None:
        with self._lock:
            lines = []
            while self._events:
                stage, start, end, details = self._events.popleft()
                lines.append(
                    f',\n{{"name": "{stage}", "ph": "X", "pid": {self._rank}, "tid": "{stage}", '
                    f'"ts": {start * 1e6:.1f}, "dur": {(end - start) * 1e6:.1f}, "args": {json.dumps(details)}}}'
                )
            if lines:
                self._write("".join(lines))

    def _write(self, text: str) -> None:
        if self._file:
            try:
                self._file.write(text.encode() + _TAIL)
                self._file.flush()
                self._file.seek(-len(_TAIL), os.SEEK_CUR)
            except OSError as error:
                self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        logger.warning("cannot write the trace to %s (%s); see BYTEPS_TRACE_DIR", self.path, error.strerror)
        self._close_file()

    def _close_file(self) -> None:
        file, self._file, self._room = self._file, None, 0
        if file:
            with contextlib.suppress(OSError):
                file.close()

    def close(self) -> None:
        self.flush()
        with self._lock:
            self._close_file()
