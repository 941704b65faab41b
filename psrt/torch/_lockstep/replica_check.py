"""Comparing the ranks' weights now and then, so that replicas never drift apart in silence."""

import itertools
from collections.abc import Callable, Mapping

import torch

from psrt.errors import TensorMismatchError
from psrt.log import logger
from psrt.torch._c10d.collectives import Group
from psrt.torch._c10d.handle import Handle
from psrt.torch._replica.digests import ballot, digest_of_all, digests, disputed
from psrt.torch._runtime import sessions

_LISTED = 8


def _listed(ranks: list[int]) -> str:
    more = f" and {len(ranks) - _LISTED} more" if len(ranks) > _LISTED else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:_LISTED]))}{more}"


class ReplicaCheck:
    """It travels with a step's gradients, and is read when they have arrived."""

    def __init__(self, group: Group, prefix: str) -> None:
        self._group, self._prefix, self._config = group, prefix, group.engine.config
        self._session = sessions.current()
        self._under_way: tuple[Handle[list[int]], list[str]] | None = None
        self._has_warned = False

    def begin(self, weights: Callable[[], Mapping[str, torch.Tensor | None]], abstains: bool) -> None:
        """`weights` has None for those that may differ."""
        group, every = self._group, self._config.replica_check_steps
        step, is_on = self._session.next_number(f"{self._prefix} steps"), self._config.replica_check != "off"
        # Most causes act from the start. Step 0 also shows that the ranks have the same setting.
        is_due = step == 0 or (is_on and (step % every == 0 or (step < every and step.bit_count() == 1)))
        if len(group.members) == 1 or not is_due:
            return
        named = weights()
        votes = [0] * (2 * len(named) + len(group.members))
        if is_on and not abstains:
            own = digests([named[name] for name in sorted(named)])
            votes[: 2 * len(named)] = ballot(own)
            votes[2 * len(named) + sorted(group.members).index(group.engine.rank)] = 1 + digest_of_all(own)
        setting = f"PSRT_REPLICA_CHECK_STEPS={every}" if is_on else "PSRT_REPLICA_CHECK=off"
        setting += f" and PSRT_CODEC_CHECK_STEPS={self._config.codec_check_steps}"
        label = f"a check of {len(named)} parameters with {setting}"
        self._under_way = group.vote(f"{self._prefix}/(replicas)", votes, label=label), list(named)

    def end(self) -> None:
        if self._under_way is None:
            return
        (handle, names), self._under_way = self._under_way, None
        tally = handle.wait()
        differing = set(itertools.compress(sorted(names), disputed(tally[: 2 * len(names)])))
        if not differing:
            return
        alike: dict[int, list[int]] = {}
        for rank, digest in zip(sorted(self._group.members), tally[2 * len(names) :], strict=True):
            if digest:
                alike.setdefault(digest, []).append(rank)
        self._report(next(name for name in names if name in differing), len(differing) - 1, list(alike.values()))

    def _report(self, first: str, others: int, alike: list[list[int]]) -> None:
        message = (
            f"{self._prefix}: the replicas differ, first in {first!r}{f' and in {others} more' if others else ''}: "
            f"{' against '.join(map(_listed, alike[:_LISTED]))}{' and others' * (len(alike) > _LISTED)}. "
            "All ranks must start from the same weights and change them alike; "
            "if these differ on purpose, set PSRT_REPLICA_CHECK=off"
        )
        if self._config.replica_check == "error":
            raise TensorMismatchError(message)
        if not self._has_warned and self._group.engine.rank == alike[0][0]:
            logger.warning("%s", message)
        self._has_warned = True
