"""A job under another launcher: the ranks meet in a torch store, and start the scheduler and servers themselves."""

import dataclasses
import datetime
import itertools
import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from psrt.config import Config
from psrt.errors import SetupError
from psrt.foreign_launchers import Launch
from psrt.log import listing, logger
from psrt.service_process import ServiceProcess
from psrt.transport import addresses
from psrt.transport.control import FIRST_REMINDER_SECONDS, REMINDER_SECONDS, start_timeout
from psrt.transport.pulse import host_identity

_LOOK_AGAIN_SECONDS = 0.02  # a store can only block on keys that are absent, and stale ones are present
_DIAL_SECONDS = 5.0
_REDIAL_SECONDS = 0.2


def _store_host(store: Any) -> str:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return str(store.host) if isinstance(store, dist.TCPStore) else socket.gethostname()


def _wait_for(look: Callable[[], str], config: Config, deadline: float, pause: float = _LOOK_AGAIN_SECONDS) -> None:
    """`look` says who is still missing."""
    reminder = time.monotonic() + FIRST_REMINDER_SECONDS
    while missing := look():
        if time.monotonic() >= deadline:
            raise start_timeout(config.start_timeout, missing)
        if time.monotonic() >= reminder:
            logger.warning("waiting for %s", missing)
            reminder += REMINDER_SECONDS
        threading.Event().wait(pause)


def open_store(launch: Launch, config: Config) -> dist.Store:
    where = f"{addresses.host_port(launch.host, launch.port)} (set MASTER_ADDR and MASTER_PORT to change that)"
    serves = launch.rank == 0 and not launch.serves_store

    def missing() -> str:
        try:
            socket.create_connection((launch.host, launch.port), min(_DIAL_SECONDS, config.start_timeout)).close()
        except OSError as error:
            return f"rank 0 at {where}: {error.strerror or error}"
        return ""

    if not serves:  # torch would wait in silence, for twice as long as it is told, and then print C++ stacks
        _wait_for(missing, config, time.monotonic() + config.start_timeout, _REDIAL_SECONDS)
    try:
        return dist.TCPStore(
            launch.host,
            launch.port,
            is_master=serves,
            timeout=datetime.timedelta(seconds=config.start_timeout),
            wait_for_workers=False,
            multi_tenant=True,
        )
    except dist.DistError as error:
        raise SetupError(
            f"rank {launch.rank} cannot meet the others at {where}: {str(error).splitlines()[0]}"
        ) from None


class Hosting:
    """`config` describes this rank's place, and `services` are the processes that it has started."""

    def __init__(self, config: Config, store: dist.Store, rank: int, size: int) -> None:
        self._config, self._rank, self._size = config, rank, size
        self._store, self._store_host = dist.PrefixStore("psrt", store), _store_host(store)
        self._deadline = time.monotonic() + config.start_timeout
        self._listener: socket.socket | None = None
        self.services: list[ServiceProcess] = []
        # Two torchrun agents on one host are two machines, with local ranks of their own.
        self._card = [secrets.token_hex(8), host_identity(), os.environ.get("GROUP_RANK", "")]
        self.config = self._follow_plan(self._lead() if rank == 0 else self._await_plan())

    def _watch_store(self, look: Callable[[], str]) -> None:
        try:
            _wait_for(look, self._config, self._deadline)
        except dist.DistError as error:
            raise SetupError(f"lost the launcher's store at {self._store_host}: {str(error).splitlines()[0]}") from None

    def _lead(self) -> dict[str, Any]:
        """The store may hold an earlier attempt's keys, and restart counts differ between nodes. Nonces do not."""
        attempt = self._card[0]
        self._store.set("attempt", attempt)
        cards = {0: self._card}

        def missing() -> str:
            for rank in set(range(self._size)) - set(cards):
                if self._store.check([f"{attempt}/{rank}"]):
                    cards[rank] = json.loads(self._store.get(f"{attempt}/{rank}"))
            absent = set(range(self._size)) - set(cards)
            return f"{listing('rank', absent)} to start psrt" if absent else ""

        self._watch_store(missing)
        places = [tuple(cards[rank][1:]) for rank in range(self._size)]
        plan: dict[str, Any] = {"job": attempt, "address": "", "port": 0}
        plan["one_host"] = len({host for host, _ in places}) == 1
        if len(set(places)) > 1 or self._config.force_distributed:
            chosen = self._config.node_host or self._config.interface
            address = "127.0.0.1" if plan["one_host"] and not chosen else self._own_address()
            everywhere = self._config.bind_everywhere or (addresses.is_loopback(address) and not plan["one_host"])
            self._listener = addresses.listen(address, 0, "the scheduler", everywhere)
            plan |= {"address": address, "port": self._listener.getsockname()[1]}
        numbers = {place: number for number, place in enumerate(dict.fromkeys(places))}
        plan["places"] = [numbers[place] for place in places]
        self._store.set(f"{attempt}/plan", json.dumps(plan))
        for rank in range(1, self._size):
            self._store.set(f"{cards[rank][0]}/admitted", attempt)
        return plan

    def _own_address(self) -> str:
        settings = dataclasses.replace(self._config, scheduler_host=self._store_host)
        return addresses.advertised_address(settings, addresses.scheduler_address(settings, self._deadline))

    def _await_plan(self) -> dict[str, Any]:
        admission = f"{self._card[0]}/admitted"

        def missing() -> str:
            if self._store.check([admission]):
                return ""
            if self._store.check(["attempt"]):
                self._store.set(f"{self._store.get('attempt').decode()}/{self._rank}", json.dumps(self._card))
            return "rank 0 to gather every rank; its log says who is missing"

        self._watch_store(missing)
        plan: dict[str, Any] = json.loads(self._store.get(f"{self._store.get(admission).decode()}/plan"))
        return plan

    def _follow_plan(self, plan: dict[str, Any]) -> Config:
        # psrt numbers ranks machine by machine, so ranks that a launcher deals out in turn count as machines each.
        places = plan["places"]
        machines = [list(ranks) for _, ranks in itertools.groupby(range(self._size), places.__getitem__)]
        machine = next(index for index, ranks in enumerate(machines) if self._rank in ranks)
        neighbours = [rank for rank, place in enumerate(places) if place == places[self._rank]]
        self.local_rank, self.local_size = neighbours.index(self._rank), len(neighbours)
        # Rank 0 reaches the store over loopback only if it is on the store's host.
        via_store = addresses.is_loopback(plan["address"]) and not plan["one_host"]
        config = dataclasses.replace(
            self._config,
            machines=len(machines),
            machine=machine,
            local_rank=machines[machine].index(self._rank),
            local_size=len(machines[machine]),
            servers=len(set(places)),
            scheduler_host=self._store_host if via_store else plan["address"],
            scheduler_port=plan["port"],
            bind_everywhere=self._config.bind_everywhere or via_store,
            job_id=plan["job"],
        )
        if self._listener:
            self.services.append(ServiceProcess(config, "scheduler", self._listener))
        if config.uses_servers and self.local_rank == 0:
            self.services.append(ServiceProcess(config, "server"))
        return config
