"""Just before a step, the ranks compare their gradients, and average those that differ.

Backward averages what autograd computes. This catches the rest: gradients that were assigned or edited afterwards, and
those that no wrapper saw.
"""

import itertools
from collections.abc import Callable

import torch

from psrt.torch import _compat
from psrt.torch._autograd.averager import Averager, no_rows
from psrt.torch._autograd.passes import exchange_what_others_await
from psrt.torch._c10d.handle import Handle
from psrt.torch._replica.digests import ballot, digest_of_all, digests, disputed
from psrt.torch._runtime.buffers import in_layout_of
from psrt.torch._synchronizer.synchronizer import owner_of


class LastLook:
    def __init__(self, averager: Averager) -> None:
        self._averager, self._table, self._group = averager, averager.table, averager.table.group
        # Ranks that have not touched their gradients need not wait for them, and then cannot average any again.
        self.if_others_went_ahead: Callable[[], None] = lambda: None
        self._others_went_ahead = self._has_warned = False
        self._unread: Handle[list[int]] | None = None

    def _is_for_all_ranks(self, parameter: torch.Tensor) -> bool:
        owner = owner_of(parameter)
        return owner is None or (owner.table.group.ranks == self._group.ranks and not owner.source.is_joined())

    def _vote(self, numbers: list[int]) -> Handle[list[int]]:
        if unread := self._unread:
            self._unread = None
            unread.wait()
        return self._group.vote(f"{self._table.prefix}/(gradients at the step)", numbers, label=self._averager.label())

    def go_ahead(self) -> None:
        """In place of `take`, for a step on gradients that nothing has touched."""
        if len(self._group.members) > 1:
            self._unread = self._vote([0, 0, 1, 0])

    def take(self, in_step: bool) -> None:
        """A step also answers the ranks that called `synchronize()` once more than this one."""
        exchange_what_others_await()
        parameters = self._table.in_name_order()
        shared = list(map(self._is_for_all_ranks, parameters))
        while len(self._group.members) > 1 and any(shared) and not self._others_went_ahead:
            own = digests([p.grad if is_shared else None for p, is_shared in zip(parameters, shared, strict=True)])
            *tally, went_ahead, is_early = self._vote([*ballot([digest_of_all(own)]), 0, not in_step]).wait()
            self._others_went_ahead = bool(went_ahead)
            if disputed(tally)[0] and not went_ahead:
                self._average_differing(parameters, own)
            if not (in_step and is_early):
                break
        if self._others_went_ahead:
            self.if_others_went_ahead()

    def on_step_end(self) -> None:
        self._others_went_ahead = False

    def _average_differing(self, parameters: list[torch.Tensor], own: list[int]) -> None:
        """Exactly, since codecs have had their turn in this step. A rank without the gradient counts as zeros."""
        group, table, count = self._group, self._table, len(parameters)
        is_dense = [p.grad is not None and not p.grad.is_sparse for p in parameters]
        tally = group.vote(f"{table.prefix}/(each gradient at the step)", [*ballot(own), *is_dense]).wait()
        differing = list(
            itertools.compress(zip(parameters, tally[2 * count :], strict=True), disputed(tally[: 2 * count]))
        )
        handles = {}
        for parameter, is_dense_somewhere in differing:
            name, gradient = f"{table.names[parameter]} (at the step)", parameter.grad
            if is_dense_somewhere:
                own_part = _compat.local_part(parameter if gradient is None else gradient).detach()
                mean = torch.zeros_like(own_part) if gradient is None else own_part.to_dense().clone()
                handles[parameter] = group.start([group.reduce(name, mean, mean, "mean")], mean)
            else:
                total, ranks = group.sum_sparse(name, no_rows(parameter) if gradient is None else gradient)
                parameter.grad = total / ranks
        for parameter, handle in handles.items():
            parameter.grad = in_layout_of(parameter, handle.wait().contiguous())
        if differing and not self._has_warned:
            self._has_warned = True
            table.log(
                f"the gradient of {table.own_name(differing[0][0])!r} differs between ranks at the step, so it is "
                "averaged there, without compression"
            )
