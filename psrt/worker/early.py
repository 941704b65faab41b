"""Joining the job of psrt's own launcher before a script starts, which expects to find torchrun's variables."""

import atexit
import os
import socket

from psrt import config, log
from psrt.protocol.messages import StoreRequest
from psrt.transport import addresses
from psrt.transport.control import start_timeout
from psrt.worker.engine import Engine, start

_KEY = "psrt exec/master"

_joined: list[Engine] = []


def join() -> None:
    settings = config.for_worker()
    log.configure(settings.log_level)
    _joined.append(engine := start(settings))
    atexit.register(lambda: _joined[0].close() if _joined else None)
    export_ranks(engine)
    if not (os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT")):
        os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"] = _master(engine).split()


def has_joined() -> bool:
    return bool(_joined)


def take() -> Engine | None:
    """The caller closes it."""
    return _joined.pop() if _joined else None


def export_ranks(engine: Engine) -> None:
    """Libraries such as Accelerate read these, and bpslaunch cannot know them before the job starts."""
    os.environ.update(RANK=str(engine.rank), WORLD_SIZE=str(engine.size), GROUP_RANK=str(engine.config.machine))


def _master(engine: Engine) -> str:
    """Rank 0's address, and a port that is free there."""
    settings, roster = engine.config, engine.observer.roster
    address = roster.machine_addresses[0] if roster and settings.uses_servers else "127.0.0.1"
    if engine.rank == 0:
        with socket.create_server(("", 0)) as free:
            port = b"%d" % free.getsockname()[1]
        if engine.size > 1:
            engine.ask_store(StoreRequest(0, "set", _KEY, port, b""), settings.start_timeout)
    elif not (port := engine.ask_store(StoreRequest(0, "get", _KEY, b"", b""), settings.start_timeout) or b""):
        raise start_timeout(settings.start_timeout, "rank 0 to choose a port; is `psrt exec` in its command?")
    return f"{addresses.seen_from(address, settings.scheduler_host or address)} {port.decode()}"
