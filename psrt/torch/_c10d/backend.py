"""Makes psrt known to torch.distributed."""

import os
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import parse_qs, urlparse

import torch.distributed as dist

from psrt.errors import SetupError
from psrt.torch import _compat
from psrt.torch._c10d.collectives import Group
from psrt.torch._c10d.process_group import BACKEND, ProcessGroup
from psrt.torch._patches import env_rendezvous
from psrt.torch._runtime import sessions
from psrt.torch._runtime.meeting import Meeting


def _check_same_ranks(session: sessions.Session, rank: int, size: int) -> None:
    engine = session.engine
    if (rank, size) != (engine.rank, engine.size):
        raise SetupError(
            f"torch.distributed has this process as rank {rank} of {size}, "
            f"but psrt's variables make it rank {engine.rank} of {engine.size}"
        )


def psrt_group_for(group: dist.ProcessGroup | None) -> ProcessGroup:
    """psrt's group for the ranks of `group`, or of the default group, whatever its backend."""
    session, group = sessions.start(), group or dist.group.WORLD
    if isinstance(group, ProcessGroup) and group.session is session:
        return group
    assert group is not None
    _check_same_ranks(session, dist.get_rank(), dist.get_world_size())
    twin = ProcessGroup(f"beside {group.group_name}", dist.get_process_group_ranks(group))
    _compat.list_ranks(twin, dist.get_process_group_ranks(group))
    return twin


def group_of(group: dist.ProcessGroup | None) -> Group:
    """For an argument that users give."""
    if group is None:
        return Group.everyone(sessions.current().engine)
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"expected a torch.distributed process group that this rank is in, not {group!r}")
    return Group(sessions.current().engine, tuple(sorted(psrt_group_for(group).group.members)))


def _create(options: Any, backend_options: object) -> ProcessGroup:
    members = list(options.global_ranks_in_group)
    if not members:
        place = options.group_rank, options.group_size
        _check_same_ranks(sessions.start(Meeting(options.store, *place)), *place)
    timeout = None if options.timeout == dist.default_pg_timeout else options.timeout.total_seconds()
    return ProcessGroup(options.group_id, members or range(options.group_size), timeout)


def _env_rendezvous(torchs: Callable[..., Any], url: str, **options: Any) -> Iterator[tuple[dist.Store, int, int]]:
    """torch's own, except where that would fail for want of variables that psrt's launchers have no need of."""
    given = parse_qs(urlparse(url).query)
    needed = [name for name in ("RANK", "WORLD_SIZE") if name.lower() not in given] + ["MASTER_ADDR", "MASTER_PORT"]
    if all(map(os.environ.get, needed)):
        yield from torchs(url, **options)
        return
    session = sessions.start()
    rank, size = session.engine.rank, session.engine.size
    stated = given.get("rank", [rank])[0], given.get("world_size", [os.environ.get("WORLD_SIZE") or size])[0]
    _check_same_ranks(session, int(stated[0]), int(stated[1]))
    yield session.new_store(), rank, size


dist.Backend.register_backend(BACKEND, _create, extended_api=True, devices=["cpu", "cuda"])
env_rendezvous.install(_env_rendezvous)  # a script may go from the import straight to init_process_group
