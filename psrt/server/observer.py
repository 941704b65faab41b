"""What a server tells of itself: progress for the scheduler, and its trace."""

import time
from collections.abc import Callable

from psrt.config import Config
from psrt.observe.recorder import Recorder
from psrt.protocol.messages import Push, Roster
from psrt.protocol.progress import Progress
from psrt.server.folding import run_folds
from psrt.server.state import Delivery, Reply

_REPORT_SECONDS = 0.5


class Observer:
    """A server counts no steps. It traces the pushes that workers have marked, and the folds that those complete."""

    def __init__(self, config: Config, roster: Roster) -> None:
        self._recorder = Recorder(config.trace_directory, roster.job, "server", roster.rank) if config.traces else None
        self._tracing: Recorder | None = None
        self._bytes_sent = self._bytes_received = 0
        self._next_report = 0.0

    def on_push(self, rank: int, push: Push, payload_bytes: int, arrived: float) -> None:
        """A partition has been checked and filed."""
        self._bytes_received += payload_bytes
        if self._recorder and push.pushed:
            self._tracing = self._recorder if push.trace else None
            if self._tracing:
                now = time.monotonic()
                self._tracing.record("receive", arrived, now, rank=rank, push=push.trace, bytes=payload_bytes)

    def folder(self) -> Callable[[Reply], list[Delivery]]:
        """`run_folds`, timed if the last push was marked."""
        recorder = self._tracing
        if recorder is None:
            return run_folds

        def timed(reply: Reply) -> list[Delivery]:
            started, deliveries, span = time.monotonic(), run_folds(reply), reply.folds[0].span
            recorder.record("fold", started, time.monotonic(), tensor=span.name, round=span.round, chunk=span.first)
            return deliveries

        return timed

    def on_deliveries(self, deliveries: list[Delivery]) -> None:
        self._bytes_sent += sum(len(payload) * len(ranks) for ranks, _, payload in deliveries)

    def report(self, send: Callable[[Progress], None]) -> None:
        """When it is due. Also writes out the trace."""
        if (now := time.monotonic()) >= self._next_report:
            self._next_report = now + _REPORT_SECONDS
            send(Progress(self._bytes_sent, self._bytes_received, time.process_time()))
            if self._recorder:
                self._recorder.flush()

    def close(self) -> None:
        if self._recorder:
            self._recorder.close()
