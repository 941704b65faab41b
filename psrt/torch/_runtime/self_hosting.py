"""A job under another launcher, whose ranks start the scheduler and the servers themselves."""

import contextlib
import dataclasses
import itertools
import os
import secrets
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from psrt.config import Config
from psrt.errors import SetupError
from psrt.log import logger
from psrt.service_process import ServiceProcess
from psrt.torch._runtime.meeting import Meeting
from psrt.transport import addresses, interfaces
from psrt.transport.pulse import host_identity

_PROBE_SECONDS, _PROBE_THREADS = 8.0, 32  # enough for TCP's fourth try


class _Offer(NamedTuple):
    """Where a machine would listen."""

    address: str
    server_port: int
    scheduler_port: int


def _is_reachable(address: str, port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_connection((address, port), _PROBE_SECONDS):
        return True
    return False


class Hosting:
    """`config` describes this rank's place, and `services` are the processes that it has started."""

    def __init__(self, config: Config, meeting: Meeting, seconds_to_arrive: float) -> None:
        self._meeting = meeting
        self.services: list[ServiceProcess] = []
        token = meeting.convene("" if config.token else secrets.token_hex(32), seconds_to_arrive)
        self.config = dataclasses.replace(config, token=token or config.token, job_id=meeting.attempt)
        # Two torchrun agents on one host are two machines, with local ranks of their own.
        place = host_identity(), os.environ.get("GROUP_RANK", "")
        places = list(map(tuple, meeting.share("hosts", place, config.start_timeout)))
        self._is_one_host = len({host for host, _ in places}) == 1
        self._take_place(places)
        if self.config.uses_servers:
            with contextlib.ExitStack() as listeners:
                self._start_services(listeners)

    def _take_place(self, places: list[tuple[str, ...]]) -> None:
        """psrt numbers ranks machine by machine, so ranks that a launcher deals out in turn count as machines each."""
        rank = self._meeting.rank
        machines = [list(ranks) for _, ranks in itertools.groupby(range(len(places)), places.__getitem__)]
        machine = next(index for index, ranks in enumerate(machines) if rank in ranks)
        neighbours = [other for other, place in enumerate(places) if place == places[rank]]
        self.local_rank, self.local_size = neighbours.index(rank), len(neighbours)
        self.config = dataclasses.replace(
            self.config,
            machines=len(machines),
            machine=machine,
            local_rank=machines[machine].index(rank),
            local_size=len(machines[machine]),
        )

    def _own_address(self) -> str:
        config = dataclasses.replace(self.config, scheduler_host=self._meeting.host)
        is_chosen = config.node_host or config.interface
        if self._is_one_host and not is_chosen:
            return "127.0.0.1"
        store = addresses.scheduler_address(config, time.monotonic() + config.start_timeout)
        address = addresses.advertised_address(config, store)
        return address if is_chosen else interfaces.backends_address(os.environ, address)

    def _seen_from_here(self, address: str) -> str:
        """A rank reaches the store over loopback only if it is on the store's host."""
        return self._meeting.host if addresses.is_loopback(address) and not self._is_one_host else address

    def _start_services(self, listeners: contextlib.ExitStack) -> None:
        """Only on machines that all others reach. One behind NAT or a firewall dials out, as a worker does."""
        address, offer = self._own_address(), None
        if self.local_rank == 0:
            everywhere = self.config.bind_everywhere or (addresses.is_loopback(address) and not self._is_one_host)
            server = listeners.enter_context(addresses.listen(address, self.config.port, "DMLC_PORT", everywhere))
            scheduler = listeners.enter_context(addresses.listen(address, 0, "the scheduler", everywhere))
            offer = _Offer(address, server.getsockname()[1], scheduler.getsockname()[1])
        offers = self._meeting.share("addresses", offer, self.config.start_timeout)
        hosts = self._reached_by_all({rank: _Offer(*each) for rank, each in enumerate(offers) if each})
        first = hosts[min(hosts)]
        self.config = dataclasses.replace(
            self.config,
            servers=len(hosts),
            scheduler_host=self._seen_from_here(first.address),
            scheduler_port=first.scheduler_port,
            node_host=address,
        )
        if self._meeting.rank == min(hosts):
            self.services.append(ServiceProcess(self.config, "scheduler", scheduler))
        if self._meeting.rank in hosts:
            self.services.append(ServiceProcess(self.config, "server", server))

    def _reached_by_all(self, offers: dict[int, _Offer]) -> dict[int, _Offer]:
        tried = offers if self.local_rank == 0 else {}
        with ThreadPoolExecutor(_PROBE_THREADS, "psrt-probe") as threads:
            targets = [(self._seen_from_here(offer.address), offer.server_port) for offer in tried.values()]
            answers = list(threads.map(lambda target: _is_reachable(*target), targets))
        own = [rank for rank, is_reached in zip(tried, answers, strict=True) if not is_reached]
        failures = self._meeting.share("connections", own, self.config.start_timeout)
        missed = {host: rank for rank, hosts in enumerate(failures) for host in hosts}
        causes = "; ".join(
            f"rank {rank} cannot reach rank {host} at {addresses.host_port(*offers[host][:2])}"
            for host, rank in missed.items()
        )
        if missed.keys() == offers.keys():
            raise SetupError(f"no machine can host a server: {causes}. Check firewalls, or set DMLC_INTERFACE")
        if missed and self._meeting.rank == 0:
            logger.warning("going on without a server on %d of %d machines: %s", len(missed), len(offers), causes)
        return {rank: offer for rank, offer in offers.items() if rank not in missed}
