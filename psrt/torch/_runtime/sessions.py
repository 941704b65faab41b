"""This process's membership of a job, from `init()` to `shutdown()`."""

import atexit
import contextlib
import dataclasses
import multiprocessing.util
import os
import sys
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable
from types import TracebackType
from typing import Any, cast

import torch.distributed as dist

import psrt_autoload
from psrt import config, log
from psrt.errors import PsrtError, SetupError
from psrt.foreign_launchers import detect
from psrt.planner.setting import check_pace, check_setting
from psrt.protocol.messages import Patience
from psrt.service_process import ServiceProcess
from psrt.torch import _compat
from psrt.torch._runtime import call_order, residents
from psrt.torch._runtime.kept_steps import KeptSteps
from psrt.torch._runtime.meeting import Meeting, open_store
from psrt.torch._runtime.self_hosting import Hosting
from psrt.torch._runtime.store import SchedulerStore
from psrt.worker import early, engine

_CALLS_WITHOUT_A_WRAPPER = 200  # by then, a script is training without one

_FAILED_EXIT_SECONDS = 20.0  # for which a rank that exits with an error stays, in case another is saving its state
_LAST_START_SECONDS = 15.0  # for which an exit waits for a start that is under way


def _checked_settings() -> config.Config:
    settings = config.for_worker()
    check_setting(settings.compression)
    check_pace(settings.pace)
    log.configure(settings.log_level)
    return settings


class Session:
    def __init__(self, settings: config.Config, meeting: Meeting | None, scripts_timeout: float = 0.0) -> None:
        self._services: list[ServiceProcess] = []
        self.local_rank, self.local_size = settings.local_rank, settings.local_size
        self.configured_by_variables = settings.describes_a_job
        self._seconds_to_arrive = settings.start_timeout
        if scripts_timeout:
            settings = self._as_patient_as_the_script(settings, scripts_timeout)
        if not settings.describes_a_job:
            settings = self._host_under_another_launcher(settings, meeting)
        try:
            self.engine = early.take() or engine.start(settings)
        except BaseException:
            self._stop_services(finished=False)
            raise
        self.ask_for_patience(scripts_timeout)
        self.ends_with_the_others = False  # so no rank trains on once this one has finished
        self._lock = threading.RLock()  # a signal's handler may save a checkpoint
        self.counters: Counter[str] = Counter()
        self.wrapper_counts: Counter[str] = Counter()  # these outlast a renumbering of the ranks
        self.kept_steps = KeptSteps()
        self.wrappers: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()  # synchronizers
        self.has_wrapped = bool(scripts_timeout)
        self.size_when_suspended = self.engine.size
        self.calls_in_a_group = 0  # of push_pull_group_sync_inplace
        # The others' rounds need a rank until it has called finish(), even if its script has dropped the optimizer.
        self.running_paces: set[Any] = set()
        self._stores: list[dist.Store] = []  # torch holds no reference to a store that is written in Python
        self.speed_reading = time.time(), 0

    def _as_patient_as_the_script(self, settings: config.Config, seconds: float) -> config.Config:
        """Except where the user has set psrt's own clocks."""
        if "PSRT_START_TIMEOUT" not in settings.given:
            self._seconds_to_arrive = seconds
        return dataclasses.replace(
            settings,
            timeout=settings.timeout if "PSRT_TIMEOUT" in settings.given else seconds,
            patience=0.0 if "PS_HEARTBEAT_TIMEOUT" in settings.given else seconds,
        )

    def ask_for_patience(self, scripts_timeout: float) -> None:
        if scripts_timeout and "PS_HEARTBEAT_TIMEOUT" not in self.engine.config.given:
            self.engine.tell_scheduler(Patience(scripts_timeout))

    def _host_under_another_launcher(self, settings: config.Config, meeting: Meeting | None) -> config.Config:
        if meeting is None and dist.is_initialized():
            meeting = Meeting(_compat.default_store(), dist.get_rank(), dist.get_world_size())
        if meeting is None or isinstance(meeting.store, SchedulerStore):
            launch = detect(os.environ)
            if launch is None or launch.size == 1:
                if not settings.force_distributed:
                    return settings
                return self._host(settings, Meeting(dist.HashStore(), 0, 1))
            if launch.one_machine_job and not settings.force_distributed:
                self.local_rank, self.local_size = launch.rank, launch.size
                return dataclasses.replace(
                    settings, local_rank=launch.rank, local_size=launch.size, job_id=launch.one_machine_job
                )
            meeting = Meeting(open_store(launch, settings), launch.rank, launch.size)
        return self._host(settings, meeting)

    def _host(self, settings: config.Config, meeting: Meeting) -> config.Config:
        self._meeting = meeting  # rank 0 may be the store's server
        hosting = Hosting(settings, meeting, self._seconds_to_arrive)
        self._services, self.local_rank, self.local_size = hosting.services, hosting.local_rank, hosting.local_size
        return hosting.config

    def next_number(self, sequence: str) -> int:
        with self._lock:
            number, self.counters[sequence] = self.counters[sequence], self.counters[sequence] + 1
        if number == _CALLS_WITHOUT_A_WRAPPER:
            self._warn_of_unused_variables()
        return number

    def next_wrapper(self, series: str) -> int:
        self.wrapper_counts[series] += 1
        return self.wrapper_counts[series] - 1

    def next_name(self, sequence: str) -> str:
        """For a call of all ranks."""
        return call_order.next_call(sequence, (), self.next_number)[0]

    def _warn_of_unused_variables(self) -> None:
        """Those that only a wrapper reads. Once there is one, it speaks for them."""
        if self.has_wrapped or self.engine.rank or psrt_autoload.is_active():
            return
        given, self.has_wrapped = self.engine.config.given, True
        for name in sorted(given & {"PSRT_COMPRESSION", "PSRT_PACE", "PSRT_PLAN_DIR", "BYTEPS_ENABLE_ASYNC"}):
            if getattr(self.engine.config, config.VARIABLES[name].name) not in ("none", "lockstep", False):
                log.logger.warning(
                    "%s is unused so far: it applies to psrt's DistributedDataParallel, DistributedOptimizer and "
                    "register_hook, and this script has called none of them",
                    name,
                )

    def _store_prefix(self) -> str:
        return f"{self.engine.generation}.{self.next_number('store')}"

    def new_store(self) -> dist.Store:
        alone = self.engine.size == 1
        self._stores.append(dist.HashStore() if alone else SchedulerStore(self.engine, self._store_prefix()))
        return self._stores[-1]

    def close(self, reason: str | None, grace: float = 0.0) -> None:
        if reason is None and not self.engine.failed:
            self._warn_of_unused_variables()
        try:
            self.engine.close(reason, grace)
        finally:
            residents.close(self.engine.failed)
            self._stop_services(finished=not (self.engine.failed or self.engine.suspended))

    def _stop_services(self, finished: bool) -> None:
        for service in self._services:
            # The others may be waiting in a collective of torch's, which fails only once this process has gone.
            service.release() if finished and self.ends_with_the_others else service.stop(finished)


class _Start(threading.Thread):
    """Beside the script, which waits for other ranks only when it needs them."""

    def __init__(self, meeting: Meeting, timeout: float) -> None:
        super().__init__(name="psrt-start", daemon=True)
        self._settings, self.meeting, self._timeout = _checked_settings(), meeting, timeout
        self.failure: str | None = None

    def run(self) -> None:
        global _session
        try:
            _session = Session(self._settings, self.meeting, self._timeout)
        except Exception as error:  # also whatever a script's own kind of store raises
            self.failure = str(error) if isinstance(error, PsrtError) else repr(error)


_lock = threading.RLock()
_session: Session | None = None
_start: _Start | None = None
_hooked_process = 0
before_exit: list[Callable[[], None]] = []


def start_beside_script(meeting: Meeting, timeout: float) -> None:
    global _start
    if not (_session or is_starting()):
        install_exit_hooks()
        _start = _Start(meeting, timeout)
        _start.start()
        with contextlib.suppress(RuntimeError):  # an exit handler would be too late, since no thread starts after this
            cast(Any, threading)._register_atexit(_await_start_unless_crashed)


def _await_start_unless_crashed() -> None:
    if not hasattr(sys, "last_value"):
        _await_start()


def _await_start() -> None:
    if _start:
        _start.join(_LAST_START_SECONDS)


def end_start() -> None:
    """Its store is about to go, and the other ranks may yet need this one."""
    _await_start()
    abandon_start("the process group ended before all ranks had come", 1.0)


def is_starting() -> bool:
    return bool(_start and _start.is_alive())


def abandon_start(reason: str, seconds: float | None = None) -> None:
    if _start and _start.is_alive():
        _start.meeting.abandoned.set()
        _start.join(seconds)
        _start.failure = reason


def failure_to_start() -> str | None:
    """Waits for a start that is under way."""
    if _start and not _session:
        _start.join()
        return _start.failure
    return None


def current() -> Session:
    if failure := failure_to_start():
        raise SetupError(failure)
    if _session is None:
        raise PsrtError("psrt is not running: call psrt.torch.init() first")
    return _session


def is_running() -> bool:
    return _session is not None


def has_wrappers() -> bool:
    return bool(_session and _session.wrappers)


def start(meeting: Meeting | None = None) -> Session:
    global _session
    with _lock:
        install_exit_hooks()
        if failure := failure_to_start():
            raise SetupError(failure)
        if _session is None:
            _session = Session(_checked_settings(), meeting)
        return _session


def stop(reason: str | None = None, grace: float = 0.0) -> None:
    global _session, _start
    if not reason and multiprocessing.parent_process():  # its exit handlers run in another order
        _await_start()
    abandon_start("psrt has been shut down", 1.0)
    with _lock:
        session, _session, _start = _session, None, None
    if session:
        session.close(reason, grace)


def _leave(error: BaseException | None) -> None:
    """An error fails the job under this rank's name."""
    while before_exit:
        before_exit.pop()()
    code = error.code if isinstance(error, SystemExit) else psrt_autoload.exit_code
    try:
        if error and not isinstance(error, SystemExit):
            stop(f"{type(error).__name__}: {str(error)[:1000]}".removesuffix(": "))
        else:
            stop(f"it exited with {code!r:.1000}", _FAILED_EXIT_SECONDS) if code else stop()
    except PsrtError as failure:
        log.report(failure)


def install_exit_hooks() -> None:
    """An uncaught set-up mistake prints one line."""
    global _hooked_process
    if _hooked_process == os.getpid():
        return
    _hooked_process, previous = os.getpid(), sys.excepthook
    uncaught: list[BaseException] = []

    def on_uncaught(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if not hasattr(sys, "ps1"):  # an interactive session lives on
            uncaught.append(error)
        if isinstance(error, SetupError):
            log.report(error)
        else:
            previous(kind, error, trace)

    sys.excepthook = on_uncaught
    atexit.register(lambda: _leave(uncaught[0] if uncaught else None))
    if multiprocessing.parent_process():  # one that was forked runs no exit handlers
        multiprocessing.util.Finalize(None, lambda: _leave(sys.exc_info()[1]), exitpriority=-100)
