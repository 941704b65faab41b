"""Joining a job: the connections that a worker holds until it leaves."""

import contextlib
import dataclasses
import hashlib
import os
import socket
import threading
import time

from psrt.config import Config
from psrt.errors import PeerLostError, PsrtError
from psrt.net import addresses, sockets
from psrt.net.control import Control
from psrt.net.messages import Register
from psrt.scheduler.service import Scheduler
from psrt.worker.local_group import LocalGroup
from psrt.worker.server_links import ServerLink, greet, reachable_endpoint
from psrt.worker.staging import SharedMemoryReducer, new_staging_region
from psrt.worker.stats import Stats


class Membership:
    def __init__(self, config: Config, stats: Stats) -> None:
        """Returns once the whole job has started."""
        self._cleanup = contextlib.ExitStack()
        self._failure: PsrtError | None = None
        self.links: list[ServerLink] = []
        self.local_group: LocalGroup | None = None
        self.reducer: SharedMemoryReducer | None = None
        try:
            self._join(config if config.uses_servers else dataclasses.replace(config, servers=0), stats)
        except PsrtError as error:
            self.close(error)
            raise
        except BaseException:
            self.close(PeerLostError(f"worker {config.machine} was interrupted while the job was starting"))
            raise

    def _join(self, config: Config, stats: Stats) -> None:
        deadline = time.monotonic() + config.start_timeout
        if config.uses_servers:
            scheduler = addresses.scheduler_address(config, deadline)
            address = addresses.advertised_address(config, scheduler)
            endpoint = sockets.tcp_endpoint(scheduler, config.scheduler_port)
        else:
            scheduler = address = "localhost"
            endpoint = self._machine_scheduler(config)
        context = sockets.new_context(config)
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
        )
        self.roster = self.control.join(identity, deadline)
        if staging:
            self.reducer = SharedMemoryReducer(config.local_rank, self.roster.staging)
            self.local_group = LocalGroup(context, self.roster, config.machine, config.local_rank)
            self._cleanup.callback(self.local_group.close)
        for server, advertised in enumerate(self.roster.servers):
            self.links.append(ServerLink(context, server, reachable_endpoint(advertised, scheduler), stats))
            self._cleanup.callback(self.links[-1].close)
        self.round_trip = greet(self.links, self.roster, config, self.control)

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
        self.links, self.reducer = [], None
