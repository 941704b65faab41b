"""A barrier that names the ranks that are late. It meets in the scheduler's store, so a timeout leaves nothing open."""

import contextlib
import datetime
import time

from psrt.errors import PeerTimeoutError
from psrt.torch._c10d.collectives import Group
from psrt.torch._runtime.store import SchedulerStore

_GRACE_SECONDS = 1.0  # the first rank's verdict says more than another's own timeout
_PASSED = b"passed"


def _appears(store: SchedulerStore, key: str, deadline: float) -> bool:
    with contextlib.suppress(PeerTimeoutError):
        if (seconds := deadline - time.monotonic()) > 0:
            store.wait([key], datetime.timedelta(seconds=seconds))
    return store.check([key])


def monitored_barrier(group: Group, name: str, seconds: float, names_all: bool) -> None:
    """The first rank waits for the others. Its words are those of torch's own, which scripts look for."""
    store, position = SchedulerStore(group.engine, f"{group.engine.generation} {name}"), group.position
    deadline, timeout = time.monotonic() + seconds, f"{round(1000 * seconds)} ms, its timeout"
    if position:
        store.set(f"arrival of {position}", b"")
        key, verdict = f"verdict for {position}", f"Rank 0 failed to pass monitoredBarrier in {timeout}".encode()
        if _appears(store, key, deadline + _GRACE_SECONDS):
            verdict = store.get(key)
            store.delete_key(key)
    else:
        others = range(1, len(group.members))
        late = [other for other in others if not _appears(store, f"arrival of {other}", deadline)]
        who = f"Ranks {', '.join(map(str, late))}" if names_all else f"Rank {min(late, default=0)}"
        verdict = f"{who} failed to pass monitoredBarrier in {timeout}".encode() if late else _PASSED
        for other in others:
            store.delete_key(f"arrival of {other}")
            store.set(f"verdict for {other}", verdict)
    if verdict != _PASSED:
        raise PeerTimeoutError(f"[Rank {position}]: {verdict.decode()}")
