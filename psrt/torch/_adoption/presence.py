"""Telling a rank that is late from one that was started without psrt."""

import torch.distributed as dist

from psrt.log import listing, logger
from psrt.torch import _compat
from psrt.torch._runtime import sessions
from psrt.torch._runtime.meeting import WITHOUT_EXEC


def _key(rank: int) -> str:
    return f"psrt/present/{rank}"


def announce() -> None:
    _compat.default_store().set(_key(dist.get_rank()), "")


def give_up_on_absentees(ranks: list[int]) -> None:
    """These ranks have just finished a collective, so each that runs psrt has announced that."""
    store = _compat.default_store()
    # Another kind of store may be unable to tell.
    if not (sessions.is_starting() and isinstance(_compat.innermost(store), dist.TCPStore | dist.FileStore)):
        return
    if store.check(list(map(_key, ranks))):
        return
    absent = [rank for rank in ranks if not store.check([_key(rank)])]
    sessions.abandon_start(reason := f"it does not run on {listing('rank', absent)}; {WITHOUT_EXEC}")
    if ranks[0] in absent and dist.get_rank() == min(set(ranks) - set(absent)):  # or the first rank says so
        logger.warning("gradients travel as without psrt, since %s", reason)
