"""Joining and leaving a job, and a rank's place in it."""

import dataclasses

import torch.distributed as dist

from psrt.torch import _process_group, _session
from psrt.worker.stats import Stats


def init(lazy: bool = True) -> None:
    """Joins the job that the environment describes, or starts a job of one. Calling it again does nothing.

    Unless torch.distributed has a default process group, psrt becomes it. `lazy` has no effect.
    """
    engine = _session.start().engine
    if not dist.is_initialized():
        dist.init_process_group(
            _process_group.BACKEND, store=dist.HashStore(), rank=engine.rank, world_size=engine.size
        )


def shutdown() -> None:
    """Waits for this rank's outstanding work and leaves the job. Also runs at exit."""
    try:
        _session.stop()
    finally:
        if dist.is_initialized() and dist.get_backend() == _process_group.BACKEND:
            dist.destroy_process_group()


def rank() -> int:
    """This process's index among the worker processes of all machines."""
    return _session.current().engine.rank


def size() -> int:
    """The number of worker processes on all machines."""
    return _session.current().engine.size


def local_rank() -> int:
    """This process's index on its machine."""
    return _session.current().engine.config.local_rank


def local_size() -> int:
    """The number of worker processes on this machine."""
    return _session.current().engine.config.local_size


def barrier() -> None:
    """Returns once every rank has called it."""
    _session.current().engine.barrier()


def stats() -> Stats:
    """A reading of this rank's counters."""
    return dataclasses.replace(_session.current().engine.stats)
