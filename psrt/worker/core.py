"""The worker's native core, and the work that it leaves to Python: plug-ins, stages and callbacks."""

import itertools
import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor

from psrt import _native
from psrt._native import Task, TaskKind, TaskOperation
from psrt.compression.arrays import bytes_of, encoded
from psrt.compression.state import Snapshot
from psrt.errors import PeerLostError, PsrtError
from psrt.protocol import wire
from psrt.protocol.messages import Demand
from psrt.worker.operation import Request
from psrt.worker.stages import Stage, layout_in_phase, stages
from psrt.worker.stats import Meter

Meetings = list[tuple[str, int]]  # each with its name and round


class Core:
    """Whoever drives it calls `dispatch` when its descriptor can be read. Any thread may call the rest."""

    def __init__(self, native: _native.WorkerCore, meter: Meter, plugin_threads: Executor | None = None) -> None:
        self.native, self._meter = native, meter
        self._plugin_threads = plugin_threads or ThreadPoolExecutor(1, "psrt-plug-in")
        self._stages: dict[str, Generator[Stage, None, memoryview | None]] = {}
        self._callbacks: dict[int, Callable[[], object]] = {}
        self._tokens = itertools.count()
        self._failure: PsrtError | None = None
        self.on_failure: Callable[[], None] | None = None  # to end collectives that await a dead peer

    def submit(self, requests: Sequence[Request]) -> None:
        self.native.submit([request.ticket for request in requests])

    def when_done(self, request: Request, callback: Callable[[], object]) -> None:
        """It runs at once, or in `dispatch`, and must not block."""
        token = next(self._tokens)
        self._callbacks[token] = callback
        if not self.native.notify(request.ticket, token):
            self._callbacks.pop(token)()

    def task_done(self, task: Task) -> None:
        self.native.task_done(task)

    def fail_job(self, error: PsrtError) -> None:
        self._failure = self._failure or error
        self.native.wake()

    def dispatch(self) -> tuple[Meetings, list[Demand]]:
        """Returns what the scheduler must hear of. Raises once the job has failed."""
        if self._failure:
            raise self._failure
        tasks, meetings, demands = self.native.take_news()
        self._call_back()
        for task in tasks:
            self._start(task)
        return meetings, list(itertools.starmap(Demand, demands))

    def close(self, error: PsrtError | None) -> None:
        """Ends whatever is still under way."""
        failed, error = error is not None, error or PsrtError("psrt has been shut down")
        self.native.fail(type(error).__name__, encoded(str(error)))
        self._plugin_threads.shutdown(wait=False, cancel_futures=True)
        self._stages.clear()
        self._call_back()
        if failed and self.on_failure:
            self.on_failure()

    def _call_back(self) -> None:
        for token in self.native.take_done():
            self._callbacks.pop(token)()

    def _start(self, task: Task) -> None:
        if task.kind is TaskKind.stages:
            self._advance(task.operations[0])
        elif task.kind in (TaskKind.plugin_encode, TaskKind.plugin_decode, TaskKind.fetch_state):
            try:
                self._plugin_threads.submit(self._work_on, task)
            except RuntimeError:  # the interpreter is exiting, and this rank still has rounds to finish
                self._work_on(task)
        else:
            raise PsrtError("the GPU pipeline has been shut down")  # or its queues would have taken the task

    def _advance(self, operation: TaskOperation) -> None:
        tensor = wire.unpack_tensor(operation.identity)
        if not operation.stages_run:
            self._stages[tensor.name] = stages(tensor, operation)
        try:
            declaration, values, dense_ratio = next(self._stages[tensor.name])
        except StopIteration as end:
            del self._stages[tensor.name]
            self.native.end_stages(operation, end.value)
        else:
            self.native.run_stage(operation, declaration, bytes_of(values), dense_ratio)

    def _work_on(self, task: Task) -> None:
        try:
            for operation in task.operations:
                if task.kind is TaskKind.fetch_state and operation.state:
                    Snapshot(operation.state.kept).fetch()
                else:
                    self._run_plugin(task.kind, operation)
            self.task_done(task)
        except PsrtError as error:
            self.fail_job(error)
        except MemoryError:
            self.fail_job(PeerLostError("a rank ran out of memory in a codec"))
        except Exception as error:
            self.fail_job(PsrtError(f"a codec's work failed with {error!r}"))

    def _run_plugin(self, kind: TaskKind, operation: TaskOperation) -> None:
        layout, started = layout_in_phase(wire.unpack_tensor(operation.identity), operation), time.thread_time()
        if kind is TaskKind.plugin_encode:
            operation.encode_share(layout)
            self._meter.counters.add(encode_seconds=time.thread_time() - started)
        else:
            operation.decode_share(layout)
            self._meter.counters.add(decode_seconds=time.thread_time() - started)


class LoneCore(Core):
    """For a job of one, which has no sockets and no thread: whoever changes something carries it on."""

    def __init__(self, states: _native.StateStore, meter: Meter) -> None:
        super().__init__(_native.WorkerCore(states, meter.counters), meter)
        self._states, self._lock = states, threading.Condition()

    def submit(self, requests: Sequence[Request]) -> None:
        with self._lock:
            super().submit(requests)
            self._carry_on()

    def when_done(self, request: Request, callback: Callable[[], object]) -> None:
        with self._lock:
            super().when_done(request, callback)

    def task_done(self, task: Task) -> None:
        with self._lock:
            self.native.task_done(task)
            self._carry_on()
            self._lock.notify_all()

    def finish(self, seconds: float) -> None:
        """Waits for a device's or a plug-in's tasks, and fails those that take longer."""
        with self._lock:
            if not self._lock.wait_for(lambda: not self.native.under_way, seconds):
                self.fail_job(PsrtError("psrt has been shut down"))

    def fail_job(self, error: PsrtError) -> None:
        """Only what is under way fails, since no peer depends on this process."""
        with self._lock:
            self.native.fail(type(error).__name__, encoded(str(error)))
            self._call_back()
            self.native = _native.WorkerCore(self._states, self._meter.counters)
            self._lock.notify_all()

    def _carry_on(self) -> None:
        try:
            while True:
                self.native.drain(0.0)
                has_news = self.native.has_news
                self.dispatch()
                if not has_news:
                    return
        except BaseException as error:
            self.fail_job(error if isinstance(error, PsrtError) else PsrtError(f"an exchange failed with {error!r}"))
            raise
