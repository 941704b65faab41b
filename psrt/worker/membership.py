"""Joining a job: the connections that a worker holds until it leaves."""

import contextlib
import dataclasses
import hashlib
import os
import socket
import threading
import time
from collections.abc import Iterator

from psrt.config import Config
from psrt.errors import PeerLostError, PsrtError
from psrt.log import logger
from psrt.protocol.messages import Ready, Register, Roster, Waitlisted
from psrt.scheduler.service import Scheduler
from psrt.transport import addresses, sockets
from psrt.transport.control import FIRST_REMINDER_SECONDS, LOOK_SECONDS, REMINDER_SECONDS, Control, start_timeout
from psrt.transport.poller import Poller
from psrt.worker.local_group import LocalGroup
from psrt.worker.server_links import ServerLinks
from psrt.worker.staging import SharedMemoryReducer, new_staging_region
from psrt.worker.stats import Stats


class Membership:
    def __init__(self, config: Config, stats: Stats, resumes: bool = False) -> None:
        """Returns once the whole job has started, or with `waitlisted` set if it had already."""
        self._config = config if config.uses_servers else dataclasses.replace(config, servers=0, min_workers=0)
        self._cleanup = contextlib.ExitStack()
        self._failure: PsrtError | None = None
        self.local_group: LocalGroup | None = None
        self.reducer: SharedMemoryReducer | None = None
        self.waitlisted: Waitlisted | None = None
        with self._closing_on_failure():
            self._join(self._config, stats, resumes)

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

    def _join(self, config: Config, stats: Stats, resumes: bool) -> None:
        deadline = time.monotonic() + config.start_timeout
        if config.uses_servers:
            scheduler = addresses.scheduler_address(config, deadline)
            address = addresses.advertised_address(config, scheduler)
            endpoint = sockets.tcp_endpoint(scheduler, config.scheduler_port)
        else:
            scheduler = address = "localhost"
            endpoint = self._machine_scheduler(config)
        context = self._context = sockets.new_context(config)
        self._cleanup.callback(context.term)
        staging = new_staging_region() if config.local_size > 1 else None
        if staging:
            self._cleanup.callback(staging.close)
        self.control = Control(context, config, endpoint)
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
        )
        self.poller = Poller()
        self._cleanup.callback(self.poller.close)
        self.poller.watch(self.control.socket, self.control)
        self.servers = ServerLinks(context, config, self.poller, scheduler, address, stats)
        self._cleanup.callback(self.servers.close)
        self.control.send(identity)
        self._take(self.control.await_place(deadline))

    def await_admission(self) -> None:
        with self._closing_on_failure():
            self.control.send(Ready())
            self._take(self.control.await_place(time.monotonic() + self._config.start_timeout, admission=True))

    def _take(self, place: Roster | Waitlisted) -> None:
        if isinstance(place, Waitlisted):
            self.waitlisted = place
            return
        self.roster = roster = place
        if roster.staging:
            self.reducer = SharedMemoryReducer(self._config.local_rank, roster.staging)
            self.local_group = LocalGroup(self._context, roster, self._config.local_rank)
            self._cleanup.callback(self.local_group.close)
        self._greet_servers()

    def _greet_servers(self) -> None:
        """Returns once every server has answered. One may die meanwhile."""
        config, later = self._config, []
        deadline, reminder = time.monotonic() + config.start_timeout, time.monotonic() + FIRST_REMINDER_SECONDS
        self.servers.follow(self.roster)
        while silent := [link for link in self.servers.links if not link.welcomed]:
            self.poller.ready(LOOK_SECONDS)
            for link in self.servers.links:
                list(link.receive())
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
                    f"{', '.join(link.description for link in silent)} to answer rank {self.roster.rank}; "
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
            scheduler = Scheduler(config, endpoint)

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
        self.reducer = None
