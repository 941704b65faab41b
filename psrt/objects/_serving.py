"""A scheduler and servers for objects alone."""

import contextlib
import dataclasses
import operator
import os
from collections.abc import Iterator

from psrt import config
from psrt.errors import SetupError
from psrt.objects._client import Client
from psrt.service_process import ServiceProcess
from psrt.transport import addresses


@contextlib.contextmanager
def serve(servers: int = 1, host: str = "127.0.0.1") -> Iterator[Client]:
    """Runs them on this host until the block or the process ends. Clients elsewhere need a `host` they can reach."""
    if operator.index(servers) < 1:
        raise ValueError(f"servers is {servers}, but objects need at least one")
    try:
        address = addresses.resolve(host)
    except OSError as error:
        raise SetupError(f"cannot resolve the host {host!r} ({error.strerror})") from None
    settings = config.parse(os.environ)
    listener = addresses.listen(address, 0, "the scheduler")
    port = listener.getsockname()[1]
    settings = dataclasses.replace(settings, machines=0, servers=servers, scheduler_host=address, scheduler_port=port)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(ServiceProcess(settings, "scheduler", listener).kill)
        for _ in range(servers):
            cleanup.callback(ServiceProcess(settings, "server").kill)
        yield cleanup.enter_context(Client(addresses.host_port(address, port)))
