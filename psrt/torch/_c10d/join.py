"""Horovod's join, for ranks with unequal numbers of batches."""

from psrt.errors import PsrtError
from psrt.torch._c10d.gathers import allgather_object
from psrt.torch._runtime import sessions


def join(device: int = -1) -> int:
    """Says that this rank has run out of batches, and returns, once all have, the rank that was last.

    Meanwhile this rank adds zeros to the others' averages and takes no steps, so broadcast the weights from
    the returned rank afterwards. `device` has no effect.
    """
    session = sessions.current()
    if session.running_paces:
        raise PsrtError("a pace needs no join(): call finish() on every rank, however many steps it took")
    for synchronizer in [each for each in session.wrappers.values() if each.table.shard]:
        synchronizer.lockstep.settle()  # its last step counts only once the other shards have answered
    last = session.engine.join()
    # Calls that match by order, and codecs' step counts, went on without the ranks that had joined.
    for counters, kept_steps in allgather_object((session.counters, session.kept_steps.by_name()), "join() counters"):
        session.counters |= counters
        session.kept_steps.catch_up(kept_steps)
    return last
