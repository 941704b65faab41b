"""Whether all ranks have loaded the same codec state."""

import functools
import zlib
from collections.abc import Mapping
from typing import Any, cast

from psrt.log import logger
from psrt.torch._c10d import broadcasts
from psrt.torch._replica.digests import ballot, disputed
from psrt.torch._replica.table import Table


@functools.cache
def warn_once(line: str) -> None:
    logger.warning("%s", line)


def _mark(state: Mapping[str, Any]) -> int:
    facts = sorted((name, e["codec"], e["step"], list(e["sent_as"])) for name, e in state["tensors"].items())
    return 1 + zlib.crc32(ascii(facts).encode())


def _is_of_this_step(table: Table, state: Mapping[str, Any]) -> bool:
    """As when one rank broadcasts its live dictionary, which leaves it nothing to load itself."""
    steps = {table.own_name(p): table.kept_steps[name] for p, name in table.names.items()}
    return steps == {name: entry["step"] for name, entry in state["tensors"].items()}


def agreed_state(table: Table, state: Mapping[str, Any] | None, is_first: bool) -> Mapping[str, Any] | None:
    """Only ranks that have a state wait for the others, except in a model's first step: one may load for all."""
    group, mark, name = table.group, _mark(state) if state else 0, f"{table.prefix}/(loaded state)"
    if table.is_model and is_first and not group.engine.config.min_workers:
        holder, *marks = group.vote(
            f"{name} at the start", [bool(state) * (1 + group.engine.rank), *ballot([mark])]
        ).wait()
        if holder and disputed(marks)[0]:
            return cast(Mapping[str, Any], broadcasts.copy_object(lambda: state, group, holder - 1, name))
        return state
    sums = group.vote(name, [mark], "sum")
    if state and sums.wait() != [mark * len(group.members)]:
        if not _is_of_this_step(table, state):
            warn_once(
                f"{table.prefix}: the codecs' state that rank {group.engine.rank} loaded is unused, since the "
                "other ranks have not loaded the same checkpoint"
            )
        return None
    return state
