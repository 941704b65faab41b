"""Joining and leaving a job, and a rank's place in it."""

import dataclasses
import os
import time
from typing import Any

import torch.distributed as dist

from psrt.errors import PsrtError, SetupError
from psrt.torch._c10d import process_group
from psrt.torch._runtime import sessions
from psrt.worker import early
from psrt.worker.stats import Stats


def init(lazy: bool = True) -> None:
    """Joins the job that the environment describes, or starts a job of one. Calling it again does nothing.

    Unless torch.distributed has a default process group, psrt becomes it. `lazy` has no effect.
    """
    session = sessions.start()
    engine = session.engine
    if not dist.is_initialized():
        dist.init_process_group(
            process_group.BACKEND, store=session.new_store(), rank=engine.rank, world_size=engine.size
        )
    if engine.size > 1 and session.configured_by_variables:
        early.export_ranks(engine)
        if not os.environ.get("MASTER_ADDR"):  # Accelerate insists on it, though nothing connects to it
            os.environ["MASTER_ADDR"] = engine.config.scheduler_host or "127.0.0.1"


def shutdown() -> None:
    """Waits for this rank's outstanding work and leaves the job. Also runs at exit."""
    try:
        sessions.stop()
    finally:
        drop_default_group()


def drop_default_group() -> None:
    if dist.is_initialized() and dist.get_backend() == process_group.BACKEND:
        dist.destroy_process_group()


def follow_regrouping() -> None:
    """The ranks have been numbered afresh, so calls that match by order start again, as they do on a newcomer."""
    drop_default_group()
    sessions.current().counters.clear()
    for synchronizer in list(sessions.current().wrappers.values()):
        synchronizer.on_regrouped()
    init()


def suspend() -> None:
    """Leaves the job, but keeps wrappers and their state. The scheduler and servers wait for `resume`."""
    session = sessions.current()
    # With PSRT_MIN_WORKERS the others may go on, and then pay those themselves.
    if session.engine.is_running and not session.engine.config.min_workers:
        for synchronizer in list(session.wrappers.values()):
            synchronizer.before_suspending()
    session.size_when_suspended = session.engine.size
    session.engine.suspend()
    drop_default_group()


def resume(num_workers: int, num_servers: int, global_rank: int | None = None, context: Any = None) -> None:
    """Joins a job of `num_workers` machines as `global_rank`, or in the old place. `context` has no effect."""
    session = sessions.current()
    engine, old = session.engine, session.engine.config
    if not engine.suspended:
        raise PsrtError("resume() must follow suspend()")
    machine = old.machine if global_rank is None or global_rank < 0 else global_rank // old.local_size
    if not 0 <= machine < num_workers:
        raise SetupError(
            f"resume() makes this worker {machine}, but with {num_workers} workers ids end at {num_workers - 1}"
        )
    if (old.uses_servers or num_workers > 1) and (num_servers < 1 or not old.scheduler_port):
        raise SetupError("resume() needs at least one server, and the scheduler's address in the variables")
    counts = {"machines": int(num_workers), "servers": int(num_servers), "machine": int(machine)}
    engine.connect(dataclasses.replace(old, force_distributed=old.uses_servers, **counts), resumes=True)  # type: ignore[arg-type]
    for synchronizer in session.wrappers.values():
        synchronizer.after_resuming(max(1.0, engine.size / session.size_when_suspended))
    session.kept_steps.clear()
    follow_regrouping()


def rank() -> int:
    """This process's index among the worker processes of all machines."""
    engine = sessions.current().engine
    return (engine.waitlisted or engine).rank


def size() -> int:
    """The number of worker processes on all machines."""
    engine = sessions.current().engine
    return (engine.waitlisted or engine).size


def local_rank() -> int:
    """This process's index on its machine."""
    return sessions.current().local_rank


def local_size() -> int:
    """The number of worker processes on this machine."""
    return sessions.current().local_size


def barrier() -> None:
    """Returns once every rank has called it."""
    sessions.current().engine.barrier()


def stats() -> Stats:
    """A reading of this rank's counters."""
    return sessions.current().engine.stats


def get_pushpull_speed() -> tuple[int, float]:
    """The time in milliseconds since 1970, and the uncompressed MB/s that this rank has pushed since it last asked."""
    session = sessions.current()
    (then, before), session.speed_reading = session.speed_reading, (time.time(), session.engine.stats.dense_bytes_sent)
    now, total = session.speed_reading
    return int(1000 * now), (total - before) / 1e6 / max(now - then, 1e-9)
