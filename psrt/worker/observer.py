"""What a worker tells of itself: progress for the scheduler, and its trace."""

import collections
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Sequence

from psrt.config import Config
from psrt.log import logger
from psrt.observe import beacon
from psrt.observe.recorder import Recorder
from psrt.protocol.messages import Push, Result, Roster
from psrt.protocol.progress import Progress
from psrt.worker.operation import Operation
from psrt.worker.stats import Stats

_STEPS_KEPT = 9
_SHORTEST_TURN_SECONDS = 50e-6


class Observer:
    """The `on_` methods cost a comparison while no step is being traced."""

    def __init__(self, config: Config, stats: Stats) -> None:
        self._config, self._stats = config, stats
        self._recorder: Recorder | None = None
        self._tracing: Recorder | None = None
        self._closers: list[Callable[[], None]] = []
        self._push_numbers = itertools.count(1)
        self._step_start, self._waited_before = time.monotonic(), 0.0
        self._recent_steps: collections.deque[tuple[float, float]] = collections.deque(maxlen=_STEPS_KEPT)
        self.roster: Roster | None = None
        if (config.traces or config.metrics_port) and not config.uses_servers and config.local_size == 1:
            logger.warning("a job of one exchanges nothing, so it has no trace and no metrics; try `psrt run`")

    def on_roster(self, roster: Roster, endpoint: str) -> None:
        """The job has started, or its members have changed. `endpoint` is the scheduler's."""
        first, self.roster = self.roster is None, roster
        if not first:
            return
        config = self._config
        if config.local_rank == 0:
            self._closers.append(beacon.light(endpoint).close)
        if config.traces:
            first_step, end_step = config.trace_steps
            number = (
                roster.members[roster.rank] if roster.generation else roster.rank
            )  # a newcomer's rank was another's
            self._recorder = Recorder(
                config.trace_directory, roster.job, "worker", number,
                machine=config.machine, local_sizes=roster.local_sizes, servers=len(roster.servers),
                first_step=first_step, end_step=end_step,
            )  # fmt: skip
            self._closers.append(self._recorder.close)
        self._begin_step(time.monotonic())

    def _begin_step(self, now: float) -> None:
        self._step_start, self._waited_before = now, self._stats.wait_seconds
        if self._recorder:
            first, end = self._config.trace_steps
            self._tracing = self._recorder if first <= self._stats.steps < end else None

    def on_step(self) -> None:
        """A backward pass has all its results, and `stats.steps` counts it."""
        now = time.monotonic()
        seconds = now - self._step_start
        self._recent_steps.append((seconds, max(0.0, seconds - self._stats.wait_seconds + self._waited_before)))
        if self._tracing:
            self._tracing.record("step", self._step_start, now, step=self._stats.steps - 1)
            self._tracing.flush()
        self._begin_step(now)

    def on_submit(self, operations: Sequence[Operation]) -> None:
        if self._tracing:
            for operation in operations:
                operation.on_done = functools.partial(_record_round, self._tracing, operation.on_done)

    def on_wait(self, seconds: float) -> None:
        if self._tracing:
            now = time.monotonic()
            self._tracing.record("wait", now - seconds, now)

    def on_turn(self, woke: float) -> None:
        """The engine's thread has dealt with what woke it."""
        if self._tracing and (now := time.monotonic()) - woke > _SHORTEST_TURN_SECONDS:
            self._tracing.record("engine", woke, now)

    def on_push(self, server: int, push: Push, payload_bytes: int, started: float) -> Push:
        """A partition has been encoded. Returns what to send."""
        if not (self._tracing and push.pushed):
            return push
        number = next(self._push_numbers)
        self._tracing.record("encode", started, time.monotonic(), server=server, push=number, bytes=payload_bytes)
        return push._replace(trace=number)

    def on_result(self, server: int, result: Result, payload_bytes: int, arrived: float) -> None:
        """A result has been decoded."""
        if self._tracing and result.spans:
            span = result.spans[0]
            self._tracing.record(
                "decode", arrived, time.monotonic(),
                server=server, tensor=span.name, round=span.round, chunk=span.first, bytes=payload_bytes,
            )  # fmt: skip

    def progress(self, under_way: Iterable[Operation], now: float) -> Progress:
        """Also writes out the trace, so that a run that is killed loses only its last moments."""
        if self._recorder:
            self._recorder.flush()
        pending, stats, recent = list(under_way), self._stats, list(self._recent_steps) or [(0.0, 0.0)]
        oldest = min(pending, key=lambda operation: operation.submitted_at, default=None)
        return Progress(
            stats.bytes_sent,
            stats.bytes_received,
            time.process_time(),
            stats.steps,
            stats.dense_bytes_sent,
            stats.encode_seconds,
            stats.decode_seconds,
            stats.wait_seconds,
            step_seconds=statistics.median(whole for whole, _ in recent),
            compute_seconds=statistics.median(busy for _, busy in recent),
            pending=len(pending),
            oldest=oldest.tensor.name if oldest else "",
            oldest_seconds=max(0.0, now - oldest.submitted_at) if oldest else 0.0,
        )

    def close(self) -> None:
        self._tracing = None
        while self._closers:
            self._closers.pop()()


def _record_round(recorder: Recorder, then: Callable[[Operation], None] | None, operation: Operation) -> None:
    tensor = operation.tensor
    recorder.record(
        "round", operation.submitted_at, time.monotonic(),
        tensor=tensor.name, round=operation.round, codec=tensor.codec, bytes=operation.layout.dense_bytes,
    )  # fmt: skip
    if then:
        then(operation)
