"""An optimizer that averages its gradients during backward."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
import torch.distributed as dist

from psrt.errors import SetupError
from psrt.planner.plan import Plan
from psrt.planner.setting import AutoPace
from psrt.sync.policy import Pace
from psrt.torch import _compat
from psrt.torch._adapters.wrapping import (
    NamedParameters,
    OptimizerType,
    Wrapper,
    check_plain,
    checked_passes,
    mix_in,
    named_parameters_of,
    names_by_parameter,
)
from psrt.torch._autograd import passes
from psrt.torch._autograd.averager import Averager
from psrt.torch._autograd.hooks import watch_parameters
from psrt.torch._autograd.last_look import LastLook
from psrt.torch._autograd.shard_hooks import watch_fsdp
from psrt.torch._c10d import lifecycle
from psrt.torch._c10d.backend import group_of
from psrt.torch._c10d.replicas import Shard, find_shard, shard_among, spans_its_replicas
from psrt.torch._lockstep.exchange import Source
from psrt.torch._patches.callers import is_priming_optimizer
from psrt.torch._replica.choice import choose_for_gradients
from psrt.torch._replica.table import Table
from psrt.torch._synchronizer import carried_state, stored
from psrt.torch._synchronizer.control import steer, synchronizer_for
from psrt.torch._synchronizer.summary import log_summary, log_unused_compression
from psrt.torch._synchronizer.synchronizer import belongs_to_model, owner_of


class Distributed(Wrapper):
    def _distribute(self, names: dict[torch.Tensor, str], averager: Averager) -> None:
        owner = averager.synchronizer
        self._parameter_names, self._averager, self._synchronizer = names, averager, owner
        self._last_look, self._skips_synchronize = LastLook(averager), False
        self._watch(list(owner.table.names))
        steer(owner)
        self.attach(cast(torch.optim.Optimizer, self))
        if self in carried_state.unclaimed:
            self._load_own_state(
                {**(own := carried_state.unclaimed[self]), "states": {stored.OWN: own["states"].pop(stored.OWN, None)}}
            )
        if owner.pacer or not all(map(belongs_to_model, owner.table.names)):
            return log_summary(owner)
        reason = "DistributedDataParallel averages all of this optimizer's gradients"
        if owner.table.choice.explicit:
            log_unused_compression(owner.table, f"{reason}: give it to that")
        if averager.passes_per_step > 1:
            owner.table.log(f"backward_passes_per_step is unused, since {reason}: accumulate under its no_sync()")

    def _watch(self, parameters: list[torch.Tensor]) -> None:
        watch_parameters(self._averager, parameters)

    def _watch_new_parameters(self) -> None:
        table = self._synchronizer.table
        if new := named_parameters_of(self, self._parameter_names, table.names):
            if not table.shard and any(_compat.is_dtensor(parameter) for _, parameter in new):
                raise SetupError("this optimizer holds whole parameters: give sharded ones an optimizer of their own")
            table.add(new)
            self._watch([parameter for _, parameter in new])

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._synchronizer.check_between_runs("adding parameters")
        self._plain_class.add_param_group(self, param_group)
        self._watch_new_parameters()

    def set_backward_passes_per_step(self, passes: int) -> None:
        self._averager.passes_per_step = checked_passes(passes)

    @property
    def backward_passes_per_step(self) -> int:
        return self._averager.passes_per_step

    def synchronize(self) -> None:
        """Makes the gradients final. They already are, unless some were set by hand or backward ran too few times."""
        self._make_final(in_step=False)

    @_compat.untraced
    def _exchange_the_rest(self) -> None:
        self._watch_new_parameters()
        passes.synchronize(self._averager)

    @_compat.untraced
    def _make_final(self, in_step: bool) -> None:
        self._exchange_the_rest()
        if self._synchronizer.in_lockstep:
            self._last_look.take(in_step)

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Within it, `step()` sends nothing. It never sends a gradient twice in any case."""
        self._skips_synchronize = True
        try:
            yield
        finally:
            self._skips_synchronize = False

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self._watch_new_parameters()
        self._averager.forget_passes()
        self._plain_class.zero_grad(self, *args, **kwargs)

    def _before_overflow_check(self) -> None:
        """All ranks must see the same overflows."""
        if not self._skips_synchronize:
            self._make_final(in_step=True)

    def _distributed_step(self, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        if is_priming_optimizer():
            return self._plain_step(closure, *args, **kwargs)
        try:
            if closure is not None:
                return self._step_with(closure, *args, **kwargs)
            if not self._skips_synchronize:
                self._make_final(in_step=True)
            return self._plain_step(*((None, *args) if args else ()), **kwargs)
        finally:
            self._end_step()

    def _end_step(self) -> None:
        self._averager.exchanged = False
        self._last_look.on_step_end()

    def _step_with(self, closure: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        """The optimizer sees the mean loss, since L-BFGS branches on it. The caller gets its own back."""
        losses = []

        def evaluate() -> Any:
            own = closure()
            self._make_final(in_step=True)
            if isinstance(own, torch.Tensor | float) and self._synchronizer.in_lockstep:
                name = f"{self._averager.table.prefix}/(loss)"
                group, mean = self._averager.table.group, torch.as_tensor(own).detach().clone()
                losses.append((own, group.start([group.reduce(name, mean, mean, "mean")], mean).wait()))
                return losses[-1][1]
            return own

        returned = self._plain_step(evaluate, *args, **kwargs)
        return next((own for own, mean in losses if mean is returned), returned)


def _shard_of(
    named: dict[str, torch.Tensor], names: dict[torch.Tensor, str], process_group: dist.ProcessGroup | None
) -> Shard | None:
    """None if every rank holds these parameters whole."""
    parameters = dict.fromkeys(named.values())
    plain, replicas = [name for name, p in named.items() if not _compat.is_dtensor(p)], group_of(process_group)
    if len(plain) == len(named) and not replicas.ranks:
        return None
    strangers = [name for p, name in names.items() if p not in parameters and not _compat.is_dtensor(p)]
    if strangers and any(_compat.is_dtensor(p) and p not in names for p in parameters):
        raise SetupError(
            f"named_parameters has a gathered {strangers[0]!r} in place of its shard, as after a forward pass: "
            "call reshard() on the FSDP modules first"
        )
    if plain and process_group is None:
        raise SetupError(
            f"{plain[0]!r} is a plain tensor among sharded ones, so psrt cannot tell which ranks hold it. With tensor "
            "parallelism, pass the replicas' process_group=; if FSDP ignores it, give it an optimizer of its own"
        )
    for owner in filter(None, map(owner_of, filter(belongs_to_model, parameters))):
        if owner.table.sharding:
            return owner.table.sharding
    shard = find_shard(named) if process_group is None else shard_among(replicas, named)
    if any(spans_its_replicas(parameter, shard.replicas) for parameter in parameters):
        raise SetupError(
            "the mesh has a replicate dimension, so FSDP sends gradients uncompressed before an optimizer sees them: "
            'call register_hook(model) instead, or shard on mesh["shard"] alone'
        )
    return shard


def distribute(
    mixin: type[Distributed],
    optimizer: OptimizerType,
    named_parameters: NamedParameters | None,
    compression: Any,
    passes_per_step: int,
    process_group: dist.ProcessGroup | None = None,
    pace: Pace | Plan | AutoPace | None = None,
) -> OptimizerType:
    check_plain(optimizer)
    names, passes_per_step = names_by_parameter(named_parameters), checked_passes(passes_per_step)
    named, choice = named_parameters_of(optimizer, names), choose_for_gradients(compression)
    lifecycle.init()
    shard = _shard_of(dict(named), names, process_group)
    if pace and shard and len(shard.holders.members) != shard.holders.engine.size:
        raise SetupError("a pace needs every rank to hold a part of the same model, so it takes no pipeline stages")
    table = Table(shard.replicas if shard else group_of(None), "optimizer", named, shard)
    synchronizer = synchronizer_for(table, Source(), choice, pace)
    mix_in(mixin, optimizer)
    if shard:
        watch_fsdp()
    cast(Distributed, optimizer)._distribute(names, Averager(synchronizer, passes_per_step))
    return optimizer
