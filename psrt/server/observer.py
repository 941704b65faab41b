"""What a server tells of itself: progress for the scheduler, and its trace."""

import time
from collections.abc import Callable

from psrt._native import ServerIo
from psrt.config import Config
from psrt.observe.native_trace import record_all
from psrt.observe.recorder import Recorder
from psrt.protocol.messages import Roster
from psrt.protocol.progress import Progress

_REPORT_SECONDS = 0.5


class Observer:
    def __init__(self, config: Config, roster: Roster, io: ServerIo) -> None:
        self._recorder = Recorder(config.trace_directory, roster.job, "server", roster.rank) if config.traces else None
        self._io, self._next_report = io, 0.0

    def report(self, send: Callable[[Progress], None]) -> None:
        """When it is due. Also writes out the trace."""
        if (now := time.monotonic()) >= self._next_report:
            self._next_report = now + _REPORT_SECONDS
            send(Progress(self._io.bytes_sent, self._io.bytes_received, time.process_time()))
            if self._recorder:
                record_all(self._recorder, self._io.take_trace())
                self._recorder.flush()

    def close(self) -> None:
        if self._recorder:
            record_all(self._recorder, self._io.take_trace())
            self._recorder.close()
