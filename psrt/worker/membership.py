"""Joining a job: the connections that a worker holds until it leaves."""

import contextlib
import dataclasses
import hashlib
import os
import select
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, cast

from psrt import _native
from psrt.compression.state import StateStore
from psrt.config import Config
from psrt.errors import PeerLostError, PsrtError, SetupError
from psrt.log import logger
from psrt.protocol.messages import Ready, Register, Roster, Waitlisted
from psrt.scheduler.service import Scheduler
from psrt.transport import addresses, bulk, sockets
from psrt.transport.control import FIRST_REMINDER_SECONDS, LOOK_SECONDS, REMINDER_SECONDS, Control, start_timeout
from psrt.transport.pulse import host_identity
from psrt.transport.shared_memory import OwnedRegion, open_region
from psrt.worker import local_links
from psrt.worker.core import Core
from psrt.worker.probes import Probes
from psrt.worker.server_links import ServerLinks
from psrt.worker.stats import Meter

_MAX_STAGING_BYTES = 256 << 30


def _new_staging_region() -> OwnedRegion:
    try:
        return OwnedRegion(min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), _MAX_STAGING_BYTES))
    except OSError as error:
        raise SetupError(f"cannot map memory for this machine's ranks to share: {error}") from None


def _listen_on(endpoint: str) -> socket.socket:
    try:
        return socket.create_server(cast(Any, sockets.unix_address(endpoint)), family=socket.AF_UNIX, backlog=4096)
    except OSError:
        raise SetupError(
            "another job of this machine, or another local rank 0, is running under the same "
            "PSRT_JOB_ID: give each job its own, or start it with bpslaunch"
        ) from None


class LastJob(NamedTuple):
    """What a suspended worker needs in order to resume."""

    scheduler: str = ""
    key: str = ""


class Membership:
    def __init__(self, config: Config, states: StateStore, meter: Meter, resumes: bool, last: LastJob) -> None:
        """Returns once the whole job has started, or with `waitlisted` set if it had already."""
        self._config = config if config.uses_servers else dataclasses.replace(config, servers=0, min_workers=0)
        self._states, self._meter = states, meter
        self._cleanup = contextlib.ExitStack()
        self._failure: PsrtError | None = None
        self._listener: socket.socket | None = None
        self.waitlisted: Waitlisted | None = None
        with self._closing_on_failure():
            self._join(self._config, resumes, last)

    @contextlib.contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except PsrtError as error:
            self.close(error)
            raise
        except BaseException:
            self.close(PeerLostError(f"worker {self._config.machine} was interrupted while the job was starting"))
            raise

    def _join(self, config: Config, resumes: bool, last: LastJob) -> None:
        deadline = time.monotonic() + config.start_timeout
        if config.uses_servers:
            scheduler = addresses.scheduler_address(config, deadline)
            address = addresses.advertised_address(config, scheduler)
            endpoint = sockets.tcp_endpoint(scheduler, config.scheduler_port)
        else:
            scheduler = address = "localhost"
            endpoint = self._machine_scheduler(config)
        self._scheduler, self._address = scheduler, address
        context = self._context = sockets.new_context(config)
        self._cleanup.callback(context.term)
        staging = _new_staging_region() if config.local_size > 1 else None
        if staging:
            self._cleanup.callback(staging.close)
            if config.local_rank == 0:
                self._listener = self._cleanup.enter_context(local_links.listen(staging.reference, config.local_size))
        self.control = Control(context, config, endpoint, last.scheduler if config.uses_servers else "")
        self._cleanup.callback(lambda: self.control.close(self._failure))
        identity = Register(
            "worker",
            config.machines,
            config.servers,
            socket.gethostname(),
            os.getpid(),
            address,
            machine=config.machine,
            local_rank=config.local_rank,
            local_size=config.local_size,
            staging=staging.reference if staging else None,
            min_workers=config.min_workers,
            resumes=resumes,
            host=host_identity(),
            key=last.key,
        )
        self.control.send(identity)
        self._take(self.control.await_place(deadline))

    def await_admission(self) -> None:
        deadline, told = time.monotonic() + self._config.start_timeout, cast(Ready | None, None)

        def prove_reach() -> str:
            nonlocal told
            servers = cast(Waitlisted, self.waitlisted).servers
            if unreached := probes.unreached(servers):
                return f"{', '.join(unreached)} to answer this newcomer; check firewalls, and the path's MTU"
            if told != (ready := Ready(tuple(server.number for server in servers))):
                self.control.send(told := ready)
            return ""

        with self._closing_on_failure():
            with contextlib.closing(Probes(self._context, self._config, self._scheduler)) as probes:
                missing = "the running workers to call sync()"
                while isinstance(place := self.control.await_place(deadline, missing, prove_reach), Waitlisted):
                    self.waitlisted = place
            self._take(place)

    def _take(self, place: Roster | Waitlisted) -> None:
        if isinstance(place, Waitlisted):
            self.waitlisted = place
            return
        self.roster = place
        try:
            self._start_core(self._config, place)
        except OSError as error:
            if not place.staging:
                raise
            raise SetupError(
                f"the ranks of one machine must run in one container as one user, to share memory ({error}). "
                "Start one container for each machine, and torchrun or bpslaunch inside it, as in "
                "`srun --ntasks-per-node=1 apptainer exec IMAGE torchrun ...`"
            ) from None
        self._poller = select.poll()
        self._poller.register(self.control.descriptor, select.POLLIN)
        self._poller.register(self.core.native.descriptor, select.POLLIN)
        self.servers = ServerLinks(self.io, self._context, self._config, self._scheduler, self._address)
        self._cleanup.callback(self.servers.close)
        self._greet_servers()

    def _start_core(self, config: Config, roster: Roster) -> None:
        native = _native.WorkerCore(
            self._states.native,
            self._meter.counters,
            config.local_rank,
            [open_region(region) for region in roster.staging],
            config.partition_bytes or 0,
            config.credit or 0,
            config.codec_threads,
        )
        self.core = Core(native, self._meter, ThreadPoolExecutor(max(1, config.codec_threads), "psrt-plug-in"))
        self.io = _native.WorkerIo(native, bulk.worker_settings(config))
        self._cleanup.callback(self.io.stop)
        if self._listener:
            local_links.accept(self.io, self._listener, config.local_size)
        elif roster.staging:
            local_links.dial(self.io, roster.staging[0], config.local_rank)

    def wait(self, seconds: float) -> bool:
        """Until the scheduler or the core has something. Says whether the scheduler has."""
        ready = dict(self._poller.poll(sockets.milliseconds(seconds)))
        self.core.native.clear_wakeup()
        return self.control.descriptor in ready

    def _greet_servers(self) -> None:
        """Returns once every server has answered. One may die meanwhile."""
        config, later = self._config, []
        deadline, reminder = time.monotonic() + config.start_timeout, time.monotonic() + FIRST_REMINDER_SECONDS
        self.servers.follow(self.roster)
        while silent := self.servers.silent():
            self.wait(LOOK_SECONDS)
            list(self.servers.receive())
            for message in self.servers.news(patient=True):
                self.control.send(message)
            for message in self.control.receive():
                if isinstance(message, Roster):
                    self.roster = message
                    self.servers.follow(message)
                else:
                    later.append(message)
            if (now := time.monotonic()) >= min(deadline, reminder):
                awaited = (
                    f"{', '.join(silent)} to answer rank {self.roster.rank}; "
                    "check firewalls, and DMLC_NODE_HOST or DMLC_INTERFACE on the server"
                )
                if now >= deadline:
                    raise start_timeout(config.start_timeout, awaited)
                logger.warning("waiting for %s", awaited)
                reminder = now + REMINDER_SECONDS
        self.control.put_back += later

    def _machine_scheduler(self, config: Config) -> str:
        """A job on one machine has no scheduler process, so local rank 0 runs one on a thread."""
        job = f"{os.getuid()}/{config.job_id or config.scheduler_port}".encode(errors="backslashreplace")
        endpoint = f"ipc://@psrt-{hashlib.blake2b(job, digest_size=8).hexdigest()}"
        if config.local_rank == 0:
            scheduler = Scheduler(config, _listen_on(endpoint))

            def run() -> None:
                with contextlib.suppress(PsrtError):  # every rank is told, and raises it
                    scheduler.run()

            thread = threading.Thread(target=run, name="psrt-scheduler", daemon=True)
            thread.start()
            self._cleanup.callback(thread.join, 2.0)
        return endpoint

    def close(self, failure: PsrtError | None) -> None:
        self._failure = failure
        self._cleanup.close()
