"""This process's membership of a job, from `init()` to `shutdown()`."""

import atexit
import dataclasses
import os
import sys
import threading
import time
import weakref
from collections import Counter
from types import TracebackType
from typing import Any

import torch.distributed as dist

from psrt import config, log
from psrt.errors import PsrtError, SetupError
from psrt.foreign_launchers import detect
from psrt.planner.setting import check_setting
from psrt.service_process import ServiceProcess
from psrt.torch import _compat
from psrt.torch._runtime import call_order, residents
from psrt.torch._runtime.kept_steps import KeptSteps
from psrt.torch._runtime.self_hosting import Hosting, open_store
from psrt.torch._runtime.store import SchedulerStore
from psrt.worker import engine

_CALLS_WITHOUT_A_WRAPPER = 200  # by then, a script is training without one

Meeting = tuple[dist.Store, int, int]  # a store that all ranks share, this rank, and their number


class Session:
    def __init__(self, meeting: Meeting | None) -> None:
        settings = config.for_worker()
        check_setting(settings.compression)
        log.configure(settings.log_level)
        self._services: list[ServiceProcess] = []
        self.local_rank, self.local_size = settings.local_rank, settings.local_size
        self.configured_by_variables = settings.describes_a_job
        if not settings.describes_a_job:
            settings = self._host_under_another_launcher(settings, meeting)
        try:
            self.engine = engine.start(settings)
        except BaseException:
            self._stop_services(finished=False)
            raise
        self._lock = threading.Lock()
        self.counters: Counter[str] = Counter()
        self.kept_steps = KeptSteps()
        self.wrappers: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()  # their Gradients
        self.has_wrapped = False
        self.calls_in_a_group = 0  # of push_pull_group_sync_inplace
        # The others' rounds need a rank until it has called finish(), even if its script has dropped the optimizer.
        self.running_paces: set[Any] = set()
        self.paces: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()  # running or not, by prefix
        self._stores: list[dist.Store] = []  # torch holds no reference to a store that is written in Python
        self.speed_reading = time.time(), 0

    def _host_under_another_launcher(self, settings: config.Config, meeting: Meeting | None) -> config.Config:
        if dist.is_initialized():
            meeting = _compat.default_store(), dist.get_rank(), dist.get_world_size()
        if meeting is None or isinstance(meeting[0], SchedulerStore):
            launch = detect(os.environ)
            if launch is None or launch.size == 1:
                if not settings.force_distributed:
                    return settings
                return self._host(settings, (dist.HashStore(), 0, 1))
            if launch.one_machine_job and not settings.force_distributed:
                self.local_rank, self.local_size = launch.rank, launch.size
                return dataclasses.replace(
                    settings, local_rank=launch.rank, local_size=launch.size, job_id=launch.one_machine_job
                )
            meeting = open_store(launch, settings), launch.rank, launch.size
        return self._host(settings, meeting)

    def _host(self, settings: config.Config, meeting: Meeting) -> config.Config:
        self._meeting = meeting  # rank 0 may be the store's server
        hosting = Hosting(settings, *meeting)
        self._services, self.local_rank, self.local_size = hosting.services, hosting.local_rank, hosting.local_size
        return hosting.config

    def next_number(self, sequence: str) -> int:
        with self._lock:
            number, self.counters[sequence] = self.counters[sequence], self.counters[sequence] + 1
        if number == _CALLS_WITHOUT_A_WRAPPER:
            self._warn_of_unused_variables()
        return number

    def next_name(self, sequence: str) -> str:
        """For a call of all ranks."""
        return call_order.next_call(sequence, (), self.next_number)[0]

    def _warn_of_unused_variables(self) -> None:
        """Those that only a wrapper reads. Once there is one, it speaks for them."""
        if self.has_wrapped or self.engine.rank:
            return
        given, self.has_wrapped = self.engine.config.given, True
        for name in sorted(given & {"PSRT_COMPRESSION", "PSRT_PLAN_DIR", "BYTEPS_ENABLE_ASYNC"}):
            if getattr(self.engine.config, config.VARIABLES[name].name) not in ("none", False):
                log.logger.warning(
                    "%s is unused so far: it applies to psrt's DistributedDataParallel, DistributedOptimizer and "
                    "register_hook, and this script has called none of them",
                    name,
                )

    def restart_sequences(self) -> None:
        """Wrappers keep their numbers, which their ranks' tuple introduces."""
        self.counters = Counter({key: count for key, count in self.counters.items() if key.startswith("(")})

    def _store_prefix(self) -> str:
        return f"{self.engine.generation}.{self.next_number('store')}"

    def new_store(self) -> dist.Store:
        alone = self.engine.size == 1
        self._stores.append(dist.HashStore() if alone else SchedulerStore(self.engine, self._store_prefix()))
        return self._stores[-1]

    def close(self, reason: str | None) -> None:
        if reason is None and not self.engine.failed:
            self._warn_of_unused_variables()
        try:
            self.engine.close(reason)
        finally:
            residents.close(self.engine.failed)
            self._stop_services(finished=not (self.engine.failed or self.engine.suspended))

    def _stop_services(self, finished: bool) -> None:
        for service in self._services:
            service.stop(finished)


_lock = threading.RLock()
_session: Session | None = None
_hooks_installed = False


def current() -> Session:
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
        if _session is None:
            _session = Session(meeting)
        return _session


def stop(reason: str | None = None) -> None:
    global _session
    with _lock:
        session, _session = _session, None
    if session:
        session.close(reason)


def install_exit_hooks() -> None:
    """An uncaught set-up mistake prints one line. Any uncaught error fails the job under this rank's name."""
    global _hooks_installed
    if _hooks_installed:
        return
    _hooks_installed = True
    previous = sys.excepthook
    uncaught: list[str] = []

    def on_uncaught(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if not hasattr(sys, "ps1"):  # an interactive session lives on
            uncaught.append(f"{kind.__name__}: {str(error)[:1000]}".removesuffix(": "))
        if isinstance(error, SetupError):
            log.report(error)
        else:
            previous(kind, error, trace)

    def on_exit() -> None:
        try:
            stop(uncaught[0] if uncaught else None)
        except PsrtError as error:
            log.report(error)

    sys.excepthook = on_uncaught
    atexit.register(on_exit)
