"""The DDP communication hook. It sends each parameter's gradient under its own name; buckets stay local."""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.hooks import RemovableHandle

from psrt.errors import SetupError
from psrt.torch import _compat
from psrt.torch._adapters import fsdp
from psrt.torch._adapters.model_steps import ModelSteps, end_pace, pace_of_model, refuse_async
from psrt.torch._autograd import passes
from psrt.torch._autograd.averager import Averager
from psrt.torch._autograd.hooks import stop_averaging
from psrt.torch._c10d.backend import psrt_group_for
from psrt.torch._c10d.collectives import Collective, Group
from psrt.torch._c10d.handle import Handle
from psrt.torch._c10d.shares import neighbours_of
from psrt.torch._lockstep.exchange import Lockstep, Source
from psrt.torch._lockstep.stock import stock_for
from psrt.torch._patches import ddp_active_ranks, ddp_forward, ddp_join
from psrt.torch._replica.choice import choose_for_gradients
from psrt.torch._replica.table import Table
from psrt.torch._runtime import sessions
from psrt.torch._runtime.buffers import in_memory_order
from psrt.torch._sharding import zero
from psrt.torch._synchronizer.control import HookControl, steer, synchronizer_for
from psrt.torch._synchronizer.summary import log_summary
from psrt.torch._synchronizer.synchronizer import Route, Synchronizer
from psrt.worker.interrupts import interruptible


class HookState:
    def __init__(self, synchronizer: Synchronizer | None) -> None:
        self.synchronizer = synchronizer
        # In a join without divide_by_initial_world_size: how many ranks are still training.
        self.active_ranks: Callable[[], int] | None = None
        self.last_bucket = -1
        self.sent: list[tuple[dist.GradBucket, Handle[torch.Tensor]]] = []  # the dense ones of a lossy step
        # Buckets that the machine's GPUs have yet to gather, each with what DDP waits for.
        self.ungathered: list[tuple[Handle[torch.Tensor], torch.futures.Future[torch.Tensor]]] = []
        # The same for buckets whose means land in place. Completing each on arrival would wake the engine's thread.
        self.in_place: list[tuple[torch.Tensor, torch.futures.Future[torch.Tensor]]] = []
        self.sends_every_bucket = True  # or the last may never come, and with it the gathers
        # In its first step, DDP then waits for the means straight after the last hook. A script may set it late.
        self.has_static_graph: Callable[[], bool] = lambda: False
        self.unused: Callable[[], Iterable[torch.Tensor]] | None = None
        self.has_buckets = True  # the Python reducer has none
        self.triggers: list[RemovableHandle] = []  # hooks that tell of the start of backward

    def __reduce__(self) -> tuple[Any, ...]:
        """DDP copies its list of hooks along with itself, but not the reducer that calls them."""
        return HookState, (None,)


_states: "weakref.WeakKeyDictionary[torch.nn.Module, weakref.ref[HookState]]" = weakref.WeakKeyDictionary()


def _state_of(model: torch.nn.Module) -> HookState | None:
    return _states[model]() if model in _states else None


def _remove_triggers(state: HookState) -> None:
    while state.triggers:
        state.triggers.pop().remove()


def _before_backward(model: torch.nn.parallel.DistributedDataParallel) -> None:
    """A script may yet clear its gradients, so what they hold counts only when backward is about to add to one."""
    state = _state_of(model)
    if (
        state is None
        or state.synchronizer is None
        or state.triggers
        or state.synchronizer.lockstep.earlier_passes.is_idle
    ):
        return
    own = weakref.ref(state)

    @_compat.untraced
    def on_arrival(_: object) -> None:
        # Compiled autograd would end the step after DDP has read its buckets.
        if (alive := own()) and alive.synchronizer and not (alive.has_buckets and _compat.is_in_compiled_backward()):
            alive.synchronizer.lockstep.earlier_passes.before_pass()
            if alive.synchronizer.lockstep.earlier_passes.is_idle:
                _remove_triggers(alive)

    state.triggers = [p.register_hook(on_arrival) for p in _compat.reduced_parameters(model) if p.requires_grad]


def _gradients_in(bucket: dist.GradBucket) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each parameter with its gradient. `bucket.gradients()` ignores strides, and misplaces complex values."""
    buffer, parameters = bucket.buffer(), bucket.parameters()
    if parameters[0].is_complex() and not buffer.is_complex():
        buffer = torch.view_as_complex(buffer.view(-1, 2))
    for parameter, flat in zip(parameters, buffer.split([p.numel() for p in parameters]), strict=True):
        if parameter.is_contiguous() or not in_memory_order(parameter).is_contiguous():
            yield parameter, flat.view(parameter.shape)
        else:
            yield parameter, flat.as_strided(parameter.shape, parameter.stride())


def _send(
    state: HookState, lockstep: Lockstep, bucket: dist.GradBucket
) -> tuple[Handle[torch.Tensor], torch.futures.Future[torch.Tensor]]:
    buffer, group = bucket.buffer(), lockstep.group
    if buffer.is_sparse:
        handle = group.start([], lockstep.average_sparse(bucket.parameters()[0], buffer))
        return handle, handle.future(inline=True)
    if lockstep.table.choice.compressor:
        handle = group.start([lockstep.through_compressor(*pair) for pair in _gradients_in(bucket)], buffer)
        return handle, handle.future()

    def views() -> Iterator[torch.Tensor]:
        return (in_memory_order(values) for _, values in _gradients_in(bucket))

    machine = lockstep.machine(buffer.device) if state.sends_every_bucket else None
    request, route, *_ = lockstep.batch(bucket.parameters(), buffer, views, machine)
    handle = group.start([Collective([request], route.deliver or (lambda: None))], buffer, lockstep.submit)
    if route.gathers:
        state.ungathered.append((handle, torch.futures.Future()))
        return state.ungathered[-1]
    if route.deliver or not state.sends_every_bucket or _is_awaited_early(state, lockstep):
        return handle, handle.future(inline=route.deliver is None)
    state.in_place.append((buffer, torch.futures.Future()))
    return handle, state.in_place[-1][1]


def _is_awaited_early(state: HookState, lockstep: Lockstep) -> bool:
    """Whether DDP may go on before the callback that ends the step."""
    return state.has_static_graph() or lockstep.source.is_joined() or _compat.is_in_compiled_backward()


def _gather(state: HookState) -> None:
    ungathered, state.ungathered = state.ungathered, []
    for handle, future in ungathered:
        future.set_result(handle.wait())


def through_torch(
    state: HookState, group: dist.ProcessGroup, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """As DDP without a hook."""
    share = bucket.buffer().div_(state.active_ranks() if state.active_ranks else group.size())
    work = dist.all_reduce(share, group=group, async_op=True)
    future: torch.futures.Future[torch.Tensor] = work.get_future().then(lambda done: done.value()[0])
    return future


def _leave_to_stock(
    state: HookState, lockstep: Lockstep, bucket: dist.GradBucket, has_joined: bool
) -> torch.futures.Future[torch.Tensor]:
    assert lockstep.source.stock is not None
    future = through_torch(state, lockstep.source.stock.group, bucket)
    if bucket.is_last():
        lockstep.end_stock_step() if has_joined else _compat.after_backward(interruptible(lockstep.end_stock_step))
    return future


def _inside_machine(
    lockstep: Lockstep, bucket: dist.GradBucket, has_joined: bool
) -> torch.futures.Future[torch.Tensor]:
    buffer, engine = bucket.buffer(), lockstep.group.engine
    group = Group(engine, neighbours_of(lockstep.group, engine.rank), lockstep.group.timeout)
    name = f"{lockstep.table.prefix}/(bucket {bucket.index()}){group.series}"
    if len(group.members) == 1:
        return group.start([], buffer).future(inline=True)
    if buffer.is_sparse:
        return group.start([], torch.div(*group.sum_sparse(name, buffer))).future(inline=True)
    if machine := lockstep.machine(buffer.device):
        return through_torch(HookState(None), machine.group, bucket)
    handle = group.start([group.reduce(name, buffer, buffer, "mean")], buffer)
    if not has_joined:  # before DDP's own wait, which would hide the error's type and ignore Ctrl-C
        _compat.after_backward(interruptible(handle.wait))
    return handle.future()


def psrt_hook(state: HookState, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    owner, has_joined = state.synchronizer, _compat.backward_pass_number() < 0
    assert owner is not None
    future = _average(state, owner, bucket, has_joined)
    if owner.model_steps and bucket.is_last():
        report = functools.partial(owner.model_steps.after_backward, has_joined)
        report() if has_joined else _compat.after_backward(interruptible(report))
    return future


def _average(
    state: HookState, owner: Synchronizer, bucket: dist.GradBucket, has_joined: bool
) -> torch.futures.Future[torch.Tensor]:
    lockstep, buffer = owner.lockstep, bucket.buffer()
    if bucket.index() <= state.last_bucket:  # the last pass may have failed before its end
        state.sent, state.ungathered, state.in_place = [], [], []
        lockstep.end_step()
    state.last_bucket = bucket.index()
    _remove_triggers(state)
    if (route := owner.route()) is Route.MACHINE:
        return _inside_machine(lockstep, bucket, has_joined)
    if route is Route.STOCK:
        return _leave_to_stock(state, lockstep, bucket, has_joined)
    lockstep.begin_step(has_joined)
    left_out = None if buffer.is_sparse else lockstep.left_out
    if left_out and left_out.own:
        for parameter, gradient in _gradients_in(bucket):
            left_out.take_out(parameter, gradient)
    if left_out:
        left_out.pruning.note(_gradients_in(bucket))
    factor = len(lockstep.group.members) / state.active_ranks() if state.active_ranks and not has_joined else 1
    if factor != 1:
        buffer *= factor
    handle, future = _send(state, lockstep, bucket)
    if left_out:
        state.sent.append((bucket, handle))
    if bucket.is_last() or not state.sends_every_bucket:
        lockstep.release()
    # Under join(), a rank without batches gathers here, so all must: DDP's own all-reduce of unused parameters follows.
    if bucket.is_last() and _is_awaited_early(state, lockstep):
        interruptible(functools.partial(_gather, state))()
    if bucket.is_last() and has_joined:
        _end_step(state, lockstep, factor)
    elif bucket.is_last():
        # Runs just before DDP's own wait, which would hide the error's type and ignore Ctrl-C.
        _compat.after_backward(interruptible(functools.partial(_end_step, state, lockstep, factor)))
    return future


def _end_step(state: HookState, lockstep: Lockstep, factor: float) -> None:
    left_out, sent, state.sent = lockstep.left_out, state.sent, []
    lockstep.after_own_gradients()
    _gather(state)
    lockstep.end_step()
    while state.in_place:
        buffer, future = state.in_place.pop()
        future.set_result(buffer)
    if left_out:
        left_out.pruning.agree()
        # In a static graph's first step, DDP has copied the means already.
        left_out.pruning.apply((p, p.grad) for p in left_out.pruning.masks if p.grad is not None)
    if left_out and (left_out.means() or left_out.pruning.masks):
        for bucket, handle in sent:
            handle.wait()
            left_out.pruning.apply(_gradients_in(bucket))
            for parameter, mean in _gradients_in(bucket):
                left_out.put_back(parameter, mean, factor)


@_compat.untraced
def _hook_for_python_reducer(state: HookState, bucket):  # type: ignore[no-untyped-def]
    """It gets a gradient and its parameter, and returns nothing, but DDP refuses annotations that say so."""
    assert state.synchronizer is not None
    passes.on_gradients(state.synchronizer.averager, [bucket[1]])


def register(
    model: torch.nn.parallel.DistributedDataParallel, state: HookState, outer: tuple[Any, Any] | None = None
) -> None:
    """Before a backward pass. `outer` is a state and a hook that call psrt's."""
    state.has_buckets = not _compat.uses_python_reducer(model)
    if state.has_buckets and model.find_unused_parameters and not model.static_graph:
        state.unused = _compat.unused_parameters(model)
    model.register_comm_hook(*outer or (state, psrt_hook if state.has_buckets else _hook_for_python_reducer))
    _states[model] = weakref.ref(state)
    ddp_forward.when_training(_before_backward)
    ddp_active_ranks.count_for(_state_of)
    state.sends_every_bucket = not getattr(model, "skip_all_reduce_unused_params", False)
    wrapper = weakref.ref(model)
    state.has_static_graph = lambda: getattr(wrapper(), "static_graph", False)


def start(state: HookState) -> None:
    """Once it is registered, and has its synchronizer."""
    owner = state.synchronizer
    assert owner is not None
    owner.source.unused = state.unused
    if not state.has_buckets:
        Averager(owner, 1)
    log_summary(owner)


def refuse_join() -> SetupError:
    return SetupError(
        "DistributedDataParallel's join() needs a fixed set of ranks, and with PSRT_MIN_WORKERS they change: "
        "draw equal numbers of batches with elastic.Sampler, or use DistributedOptimizer and psrt.torch.join()"
    )


def _join_hook_while_ranks_last(
    model: torch.nn.parallel.DistributedDataParallel, generation: int, **kwargs: Any
) -> Any:
    if sessions.current().engine.generation != generation:
        raise refuse_join()
    return type(model).join_hook(model, **kwargs)


def refuse_newcomer() -> SetupError:
    return SetupError(
        "torch's DistributedDataParallel cannot enter a job that is running, since it is tied to the ranks that built "
        "it together: use psrt.torch.DistributedDataParallel or DistributedOptimizer"
    )


def synchronizer_of(
    model: torch.nn.parallel.DistributedDataParallel,
    compression: Any,
    pace: Any,
    module: torch.nn.Module,
    series: str = "",
) -> Synchronizer:
    refuse_async("DistributedDataParallel")
    zero.watch()
    choice = choose_for_gradients(compression)
    pace = pace_of_model(pace)
    has_buckets = not _compat.uses_python_reducer(model)
    if pace and not has_buckets:
        raise SetupError("a pace needs DDP's own reducer, and torch._dynamo.config.optimize_ddp has replaced it")
    group = psrt_group_for(model.process_group).group
    wrapper = weakref.ref(model)
    reduced = _compat.reduced_parameters(model)
    ignored = model.parameters_to_ignore
    table = Table(
        group, "model", (item for item in module.named_parameters() if not (pace and item[0] in ignored)), None, series
    )
    source = Source(
        weakref.ref(module),
        is_dropped=lambda: wrapper() is None,
        is_joined=lambda: (alive := wrapper()) is not None and _compat.has_been_joined(alive),
        stock=stock_for(model.process_group, model.device, group.engine.config) if has_buckets else None,
        ignored=ignored,
    )
    end_pace(module)
    owner = synchronizer_for(table, source, choice, pace)
    owner.claim(reduced)
    for parameter in reduced:
        stop_averaging(parameter)
    if owner.pacer:
        ModelSteps(owner, module, shares_buffers=model.broadcast_buffers)
        ddp_forward.before_forward(_before_forward)
        ddp_join.before_last_broadcast(_after_join)
    return steer(owner)


def _before_forward(model: torch.nn.parallel.DistributedDataParallel) -> None:
    if (state := _state_of(model)) and (owner := state.synchronizer) and owner.model_steps:
        owner.model_steps.before_forward()
        if owner.model_steps.is_training and not (owner.in_lockstep or owner.source.is_joined()):
            model.require_forward_param_sync = False  # or the buffers would cross the slow link at every step


def _after_join(model: torch.nn.parallel.DistributedDataParallel) -> None:
    if (state := _state_of(model)) and (owner := state.synchronizer) and owner.model_steps:
        owner.model_steps.finish()


def register_hook(model: torch.nn.Module, compression: Any = None, *, pace: Any = None) -> HookControl:
    """Sends a model's gradients through psrt, whatever its own backend. Call it before training.

    The model is torch's DDP, or one to which `fully_shard` or `replicate` was applied. The result has
    `set_compression`, `finish` and the other methods that psrt's own wrapper adds.
    """
    if fsdp.is_sharded(model) and not isinstance(model, torch.nn.parallel.DistributedDataParallel):
        return HookControl(fsdp.average_shards(model, compression, pace))
    is_ddp = isinstance(model, torch.nn.parallel.DistributedDataParallel)
    wrapper: Any = model if is_ddp else _compat.ddp_of_replicate(model) if isinstance(model, torch.nn.Module) else None
    if wrapper is None:
        raise TypeError(
            "register_hook needs a DistributedDataParallel model, or one that fully_shard or replicate was applied to, "
            f"not a {type(model).__name__}"
        )
    if (engine := sessions.start().engine).waitlisted:
        raise refuse_newcomer()
    owner = synchronizer_of(wrapper, compression, pace, wrapper.module if is_ddp else model)
    register(wrapper, state := HookState(owner))
    start(state)
    if engine.config.min_workers:
        vars(wrapper)["join_hook"] = functools.partial(_join_hook_while_ranks_last, wrapper, engine.generation)
    return HookControl(owner)
