"""Which device each rank of `psrt bench` takes."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple


class Gpus(NamedTuple):
    """What one rank sees. Equal for ranks that see the same devices, as all of `psrt run`'s do."""

    host: str
    visible: str
    number: int


def deal_out(seen: Sequence[Gpus], rank: int) -> tuple[int | None, str]:
    """The rank's GPU if all have one, and the backend to compare with. NCCL refuses ranks that share a GPU."""
    if not all(gpus.number for gpus in seen):
        return None, "gloo"
    has_enough = all(ranks <= gpus.number for gpus, ranks in Counter(seen).items())
    return seen[:rank].count(seen[rank]) % seen[rank].number, "nccl" if has_enough else "gloo"
