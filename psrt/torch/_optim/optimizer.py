"""DistributedOptimizer: an optimizer that averages its gradients during backward."""

import contextlib
import functools
import os
import zlib
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
import torch.distributed as dist

from psrt.errors import SetupError
from psrt.torch import _compat
from psrt.torch._c10d.backend import group_of
from psrt.torch._codecs import carried_state
from psrt.torch._codecs.choice import choose_for_gradients
from psrt.torch._codecs.control import steer
from psrt.torch._gradients.gradients import Gradients, owner_of
from psrt.torch._gradients.summary import log_summary, log_unused_compression
from psrt.torch._optim.averager import Averager, belongs_to_ddp
from psrt.torch._optim.last_look import LastLook
from psrt.torch._optim.wrapping import (
    NamedParameters,
    OptimizerType,
    Wrapper,
    check_plain,
    checked_passes,
    mix_in,
    names_by_parameter,
)
from psrt.torch._relaxed.paced_optimizer import keep_pace
from psrt.torch._relaxed.paces import Async, Pace, async_by_default
from psrt.torch._runtime import lifecycle
from psrt.torch._sharded.replicas import Shard, find_shard, shard_among, spans_its_replicas


class Distributed(Wrapper):
    def _distribute(self, names: dict[torch.Tensor, str], averager: Averager) -> None:
        self._parameter_names, self._averager, self._gradients = names, averager, averager.gradients
        _compat.average_before_unscaling()
        self._last_look, self._skips_synchronize = LastLook(averager), False
        self._watch_new_parameters()
        gradients = steer(averager.gradients)
        gradients.attach(cast(torch.optim.Optimizer, self), None)
        self._load_own_state(carried_state.loaded_before_wrapping(self))
        if not all(map(belongs_to_ddp, gradients.names)):
            return log_summary(gradients)
        reason = "DistributedDataParallel averages all of this optimizer's gradients"
        if gradients.choice.explicit:
            log_unused_compression(gradients, f"{reason}: give it to that")
        if averager.passes_per_step > 1:
            gradients.log(f"backward_passes_per_step is unused, since {reason}: accumulate under its no_sync()")

    def _idle_gradients(self) -> Gradients:
        self._averager.before_sending()
        return self._averager.gradients.settled()

    def _watch_new_parameters(self) -> None:
        if new := self._new_parameters(self._gradients):
            if not self._gradients.shard and any(_compat.is_dtensor(parameter) for _, parameter in new):
                raise SetupError("this optimizer holds whole parameters: give sharded ones an optimizer of their own")
            self._averager.watch(new)
            # torch's own names cannot become psrt's, since stored states and rules know these by their positions.
            listed = (zip(g["params"], g.get("param_names", ()), strict=False) for g in self.param_groups)
            if order := [name for pairs in listed for p, name in pairs if p not in self._parameter_names]:
                checksum = zlib.crc32(ascii(order).encode())
                self._averager.listed_as = f", in order {checksum:08x} (with named_parameters, any order will do)"

    def add_param_group(self, param_group: dict[str, Any]) -> None:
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
        self._averager.synchronize()

    @_compat.untraced
    def _make_final(self, in_step: bool) -> None:
        self._exchange_the_rest()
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
        if _compat.is_priming_optimizer():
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
            if isinstance(own, torch.Tensor | float):
                name = f"{self._averager.gradients.prefix}/(loss)"
                group, mean = self._gradients.group, torch.as_tensor(own).detach().clone()
                losses.append((own, group.start([group.reduce(name, mean, mean, "mean")], mean).wait()))
                return losses[-1][1]
            return own

        returned = self._plain_step(evaluate, *args, **kwargs)
        return next((own for own, mean in losses if mean is returned), returned)


def _shard_of(
    optimizer: torch.optim.Optimizer, names: dict[torch.Tensor, str], process_group: dist.ProcessGroup | None
) -> Shard | None:
    """None if every rank holds these parameters whole."""
    parameters = dict.fromkeys(p for group in optimizer.param_groups for p in group["params"])
    named = {names.get(parameter, f"parameter {index}"): parameter for index, parameter in enumerate(parameters)}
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
    for owner in filter(None, map(owner_of, filter(belongs_to_ddp, parameters))):
        if owner.sharding:
            return owner.sharding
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
    passes: int,
    process_group: dist.ProcessGroup | None = None,
) -> OptimizerType:
    check_plain(optimizer)
    names, passes = names_by_parameter(named_parameters), checked_passes(passes)
    choice = choose_for_gradients(compression)
    lifecycle.init()
    shard = _shard_of(optimizer, names, process_group)
    mix_in(mixin, optimizer)
    gradients = Gradients(shard.replicas if shard else group_of(None), "optimizer", choice, shard=shard)
    cast(Distributed, optimizer)._distribute(names, Averager(gradients, passes))
    return optimizer


def DistributedOptimizer(
    optimizer: OptimizerType,
    named_parameters: NamedParameters | None = None,
    compression: Any = None,
    backward_passes_per_step: int = 1,
    *,
    pace: Pace | str | os.PathLike[str] | None = None,
    process_group: dist.ProcessGroup | None = None,
) -> OptimizerType:
    """Returns `optimizer`, made to average its gradients over all ranks before `backward()` returns.

    With `named_parameters`, ranks may list the parameters in any order. `compression` defaults to
    `PSRT_COMPRESSION`. With several passes for a step, gradients add up locally and travel in the last. Weights are
    not broadcast.

    Shards are averaged among the ranks that hold the same ones. `process_group` names those where the parameters
    do not, as in a pipeline's stage.

    With a `pace`, or `BYTEPS_ENABLE_ASYNC`, workers leave lockstep, and `step()` does the exchanging instead.
    """
    if pace is None and async_by_default():
        pace = Async()
    if pace is not None:
        if process_group is not None:
            raise SetupError("a pace needs the whole model on every worker, so it takes no process_group")
        shard_of = functools.partial(_shard_of, optimizer, process_group=None)
        return keep_pace(pace, optimizer, named_parameters, compression, backward_passes_per_step, shard_of)
    return distribute(Distributed, optimizer, named_parameters, compression, backward_passes_per_step, process_group)
