"""A barrier that names the ranks that are late. It meets in the scheduler's store, so a timeout leaves nothing open."""

import contextlib
import datetime
import time

from psrt.errors import PeerTimeoutError
from psrt.torch._c10d.collectives import Group
from psrt.torch._runtime.store import SchedulerStore

_GRACE_SECONDS = 1.0  # the first rank's verdict says more than another's own timeout
_PASSED = "passed"
_PUNCTUAL = (
    "Rank {} successfully reached monitoredBarrier, but received errors while waiting for send/recv from rank 0. "
    "Please check rank 0 logs for faulty rank.\n Original exception: \n{}"
)


def _appears(store: SchedulerStore, key: str, deadline: float) -> bool:
    with contextlib.suppress(PeerTimeoutError):
        if (seconds := deadline - time.monotonic()) > 0:
            store.wait([key], datetime.timedelta(seconds=seconds))
    return store.check([key])


def monitored_barrier(group: Group, name: str, seconds: float, names_all: bool) -> None:
    """The first rank waits for the others. Its words are those of Gloo's, which scripts look for."""
    store, position = SchedulerStore(group.engine, f"{group.engine.generation} {name}"), group.position
    deadline = time.monotonic() + seconds
    if position:
        store.set(f"arrival of {position}", b"")
        key, verdict = f"verdict for {position}", "Rank 0 did not answer within the timeout"
        if _appears(store, key, deadline + _GRACE_SECONDS):
            verdict = store.get(key).decode()
            store.delete_key(key)
    else:
        others = range(1, len(group.members))
        late = [other for other in others if not _appears(store, f"arrival of {other}", deadline)]
        who = f"Ranks {', '.join(map(str, late))}" if names_all else f"Rank {min(late, default=0)}"
        verdict = f"[Rank 0]: {who} failed to pass monitoredBarrier in {round(1000 * seconds)} ms" if late else _PASSED
        for other in others:
            store.delete_key(f"arrival of {other}")
            store.set(f"verdict for {other}", verdict)
    if verdict != _PASSED:
        raise PeerTimeoutError(_PUNCTUAL.format(position, verdict) if position else verdict)
