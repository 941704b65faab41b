"""Decides, for a model that is sharded over all ranks, what each of FSDP's collectives sends."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from psrt.torch import _compat
from psrt.torch._autograd.backward_end import BackwardEnd
from psrt.torch._compat import FsdpGroup
from psrt.torch._lockstep.stock import Stock
from psrt.torch._replica.digests import ballot, disputed
from psrt.torch._runtime import residents
from psrt.torch._sharding.auto import STOCK, ShardedAuto
from psrt.torch._sharding.gradients import Gradients
from psrt.torch._sharding.rows import Rows
from psrt.torch._sharding.weights import Weights
from psrt.torch._synchronizer.summary import log_summary
from psrt.torch._synchronizer.synchronizer import Synchronizer, disown


class FullSharding:
    """FSDP makes its collectives in one order on all ranks, so whatever happens here may be a collective too."""

    def __init__(self, owner: Synchronizer, groups: Sequence[FsdpGroup]) -> None:
        self.owner, self._table, self._groups = owner, owner.table, groups
        self._shards = {shard.key: shard.parameter for group in groups for shard in group.shards}
        self._stock = Stock(groups[0].shard_group, groups[0].place)
        self._parts: tuple[Weights, Gradients] | None = None
        self._auto: ShardedAuto | None = None
        self._most_trained = len(self._table.trained())
        self.is_look_due = True
        self._is_in_backward = self._has_reduced = False
        self._backward_end = BackwardEnd(self._end_backward)
        self._table.gathered = self

    def _made(self) -> tuple[Weights, Gradients]:
        if self._parts is None:
            rows = Rows(self._table, self._stock.place)
            self._parts = Weights(self._table, rows, self._groups), Gradients(self._table, rows)
        return self._parts

    @property
    def _goes_by_stock(self) -> bool:
        if not self._stock.is_final and residents.is_capturing(self._stock.place):
            self._stock.is_final = True
            self._table.announce(f"it is left to {STOCK} from now on, since {residents.CAPTURED}")
        return self._stock.is_final or bool(self._auto and self._auto.way == STOCK)

    def gather(self, group: FsdpGroup, out: torch.Tensor) -> bool:
        """False if it is left to torch."""
        if not residents.is_capturing(out.device) and (self.is_look_due or group.is_idle):
            self._look([group] if group.is_idle else self._groups)
            self.is_look_due = group.is_idle
        if self._goes_by_stock:
            return False
        self._made()[0].gather(group.key, out)
        return True

    def _look(self, groups: Sequence[FsdpGroup]) -> None:
        """Between backward passes, where the script may have stepped, loaded or edited anything."""
        self._follow_parameters()
        if self._parts and _compat.backward_pass_number() == -1:
            self._is_in_backward = False
            self._parts[1].discard()
        self._follow_trained()
        self._follow_goal()
        if self._goes_by_stock:
            self.owner.loaded = None
            return self._parts[0].free() if self._parts else None
        self._take_loaded()
        self._made()[0].look(group.key for group in groups)

    def _follow_parameters(self) -> None:
        """`load_state_dict(assign=True)` replaces them."""
        for shard in (shard for group in self._groups for shard in group.shards):
            if (old := self._shards[shard.key]) is not shard.parameter:
                disown(old)
                self._table.replace(old, new := shard.parameter)
                self._shards[shard.key] = new
                self.owner.claim([new])

    def _follow_trained(self) -> None:
        """Which tensors count as small depends on the trained ones, and a first pass may have its adapters off."""
        table = self._table
        if (count := len(table.trained())) > self._most_trained:
            self._most_trained = count
            table.use(table.choice.fitted_to(table.named().items()))
            log_summary(self.owner)

    def _follow_goal(self) -> None:
        goal, has_reduced, self._has_reduced = self._table.choice.goal, self._has_reduced, False
        if goal is None or self._stock.is_final:
            self._auto = None
        elif self._auto is None or self._auto.goal is not goal:
            self._auto = ShardedAuto(self._table, goal, self._stock)
        elif has_reduced or not self._table.trained():
            self._auto.tick()

    def _take_loaded(self) -> None:
        owner, table = self.owner, self._table
        if table.may_have_state:
            is_own = owner.loaded and owner.loaded.get("shard") == table.shard
            mark = (
                1 + sum(entry["step"] for entry in owner.loaded["tensors"].values()) if owner.loaded and is_own else 0
            )
            if disputed(table.holders.vote(f"{table.holders_prefix}/(loaded state)", ballot([mark])).wait())[0]:
                owner.loaded = None
                table.announce(
                    "psrt's state in the checkpoint is unused, since not all ranks have loaded their own part of it"
                )
        was_loaded = bool(owner.loaded)
        owner.before_exchange()
        if was_loaded and self._auto:
            self._auto.apply()

    def reduce(self, reduction: _compat.FsdpReduction, values: torch.Tensor, out: torch.Tensor, factor: Any) -> bool:
        """False if it is left to torch."""
        is_outside = _compat.backward_pass_number() == -1
        if not is_outside:
            self._is_in_backward = True
            self._backward_end.request()
        if self._goes_by_stock:
            return False
        reduction = reduction._replace(may_wait=reduction.may_wait and not is_outside)
        self._made()[1].reduce(reduction, values, out, factor)
        return True

    def _end_backward(self) -> None:
        if not self._is_in_backward:
            return
        self._is_in_backward, self._has_reduced = False, True
        if self._goes_by_stock:
            return self.owner.lockstep.end_stock_step()
        gradients = self._made()[1]
        gradients.finish()
        residents.after_step()
        self.owner.lockstep.was_lossy, gradients.was_lossy = gradients.was_lossy, False
        self.owner.after_exchange()

    def state_dict(self) -> dict[str, Any]:
        return self._parts[0].state_dict() if self._parts else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._made()[0].load_state_dict(state)
