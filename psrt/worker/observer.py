"""What a worker tells of itself: progress for the scheduler, and its trace."""

import collections
import statistics
import time
from collections.abc import Callable

from psrt._native import WorkerCore
from psrt.config import Config
from psrt.log import logger
from psrt.observe.native_trace import record_all
from psrt.observe.recorder import ANOTHER_LAUNCHER, ONE_HOST, ROLES, Recorder
from psrt.protocol.messages import Roster
from psrt.protocol.progress import Progress
from psrt.transport import beacon
from psrt.transport.addresses import is_loopback
from psrt.worker.stats import Meter

_STEPS_KEPT = 9
_SHORTEST_TURN_SECONDS = 50e-6


def _launcher(config: Config) -> str:
    if not config.describes_a_job:
        return ANOTHER_LAUNCHER
    return ONE_HOST if is_loopback(config.scheduler_host) else ROLES


class Observer:
    """The `on_` methods cost a comparison while no step is being traced."""

    def __init__(self, config: Config, meter: Meter) -> None:
        self._config, self._meter = config, meter
        self._core: WorkerCore | None = None
        self._recorder: Recorder | None = None
        self._tracing: Recorder | None = None
        self._closers: list[Callable[[], None]] = []
        self._step_start, self._waited_before = time.monotonic(), 0.0
        self._recent_steps: collections.deque[tuple[float, float]] = collections.deque(maxlen=_STEPS_KEPT)
        self.roster: Roster | None = None
        if (config.traces or config.metrics_port) and not config.uses_servers and config.local_size == 1:
            logger.warning("a job of one exchanges nothing, so it has no trace and no metrics; try `psrt run`")

    def on_roster(self, roster: Roster, endpoint: str, core: WorkerCore) -> None:
        """The job has started, or its members have changed. `endpoint` is the scheduler's."""
        self._flush()
        first, self.roster, self._core = self.roster is None, roster, core
        core.set_traces(self._tracing is not None)
        if not first:
            return
        config = self._config
        if config.local_rank == 0:
            self._closers.append(beacon.light(endpoint).close)
        if config.traces:
            first_step, end_step = config.trace_steps
            # A newcomer's rank was another's.
            number = roster.members[roster.rank] if roster.generation else roster.rank
            self._recorder = Recorder(
                config.trace_directory, roster.job, "worker", number,
                machine=config.machine, local_sizes=roster.local_sizes, servers=len(roster.servers),
                first_step=first_step, end_step=end_step, launcher=_launcher(config),
            )  # fmt: skip
            self._closers.append(self._recorder.close)
        self._begin_step(time.monotonic())

    def _begin_step(self, now: float) -> None:
        self._step_start, self._waited_before = now, self._meter.wait_seconds
        if self._recorder and self._core:
            first, end = self._config.trace_steps
            self._tracing = self._recorder if first <= self._meter.steps < end else None
            self._core.set_traces(self._tracing is not None)

    def on_step(self) -> None:
        """A backward pass has all its results, and `stats.steps` counts it."""
        now = time.monotonic()
        seconds = now - self._step_start
        self._recent_steps.append((seconds, max(0.0, seconds - self._meter.wait_seconds + self._waited_before)))
        if self._tracing:
            self._tracing.record("step", self._step_start, now, step=self._meter.steps - 1)
            self._flush()
        self._begin_step(now)

    def on_compression(self, setting: str, is_auto: bool) -> None:
        """So that advice can name where this user sets it."""
        if self._recorder:
            now = time.monotonic()
            self._recorder.record("compression", now, now, setting=setting, auto=is_auto)

    def on_wait(self, seconds: float) -> None:
        if self._tracing:
            now = time.monotonic()
            self._tracing.record("wait", now - seconds, now)

    def on_turn(self, woke: float) -> None:
        """The engine's Python thread has dealt with what woke it."""
        if self._tracing and (now := time.monotonic()) - woke > _SHORTEST_TURN_SECONDS:
            self._tracing.record("engine", woke, now)

    def _flush(self) -> None:
        if self._recorder and self._core:
            record_all(self._recorder, self._core.take_trace())
            self._recorder.flush()

    def progress(self) -> Progress:
        """Also writes out the trace, so that a run that is killed loses only its last moments."""
        self._flush()
        stats, recent, now = self._meter.read(), list(self._recent_steps) or [(0.0, 0.0)], time.monotonic()
        pending, oldest, submitted_at = (self._core and self._core.oldest()) or (0, "", now)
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
            pending=pending,
            oldest=oldest,
            oldest_seconds=max(0.0, now - submitted_at),
            codecs=tuple(stats.codecs.values()),
        )

    def close(self) -> None:
        self._flush()
        self._tracing = self._core = None
        while self._closers:
            self._closers.pop()()
