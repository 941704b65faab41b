"""The DDP communication hook. It sends each parameter's gradient under its own name; buckets stay local."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from psrt.errors import SetupError
from psrt.torch import _compat
from psrt.torch._c10d.backend import psrt_group_for
from psrt.torch._c10d.collectives import Plan
from psrt.torch._c10d.process_group import ProcessGroup
from psrt.torch._codecs.choice import choose_for_gradients
from psrt.torch._codecs.control import HookControl, steer
from psrt.torch._gradients.gradients import Gradients
from psrt.torch._gradients.summary import log_summary
from psrt.torch._optim.averager import Averager, stop_averaging
from psrt.torch._relaxed.paces import refuse_async
from psrt.torch._runtime import residents, sessions
from psrt.torch._runtime.buffers import bytes_of, in_memory_order, on_host, write_back
from psrt.torch._sharded import fsdp
from psrt.worker.interrupts import interruptible
from psrt.worker.operation import Bucket
from psrt.worker.resident import Resident


class HookState:
    def __init__(self, gradients: Gradients | None) -> None:
        self.gradients = gradients
        # In a join without divide_by_initial_world_size: how many ranks are still training.
        self.active_ranks: Callable[[], int] | None = None
        self.last_bucket = -1
        # Two NCCL communicators must be called in one order on all ranks, so torch's waits until psrt's has been.
        self.waits_after: Callable[[dist.GradBucket], bool] = lambda bucket: False
        self.averager: Averager | None = None  # for the Python reducer, which has no buckets

    def __reduce__(self) -> tuple[Any, ...]:
        """DDP copies its list of hooks along with itself, but not the reducer that calls them."""
        return HookState, (None,)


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


def _plans(gradients: Gradients, bucket: dist.GradBucket) -> tuple[list[Plan], bool]:
    """Also says whether the results need no work once they have arrived."""
    buffer, parameters = bucket.buffer(), bucket.parameters()
    if gradients.choice.compressor:
        return [gradients.average(parameter, values) for parameter, values in _gradients_in(bucket)], False

    def send(values: torch.Tensor, memory: memoryview | Resident) -> list[Bucket]:
        return [gradients.bucket(bucket.index(), parameters, values, views, memory)]

    def views() -> Iterator[torch.Tensor]:
        return (in_memory_order(values) for _, values in _gradients_in(bucket))

    if resident := residents.resident(gradients.group.engine, buffer, buffer):
        return [Plan(send(buffer, resident), lambda: None)], True
    host = on_host(buffer)
    return [Plan(send(host, bytes_of(host)), lambda: write_back(host, buffer))], buffer.is_cpu


def psrt_hook(state: HookState, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    gradients, buffer = state.gradients, bucket.buffer()
    assert gradients is not None
    if bucket.index() <= state.last_bucket:  # a rank that has joined has no backward pass whose end would do this
        gradients.end_step()
    state.last_bucket = bucket.index()
    gradients.begin_step(has_joined=_compat.backward_pass_number() < 0)
    if state.active_ranks:
        buffer *= len(gradients.group.members) / state.active_ranks()
    if buffer.is_sparse:
        handle, inline = gradients.group.start([], gradients.average_sparse(bucket.parameters()[0], buffer)), True
    else:
        plans, inline = _plans(gradients, bucket)
        handle = gradients.group.start(plans, buffer)
    if state.waits_after(bucket):
        interruptible(gradients.wait_for_sent)()
    if bucket.is_last():
        # Runs just before DDP's own wait, which would hide the error's type and ignore Ctrl-C.
        with contextlib.suppress(RuntimeError):  # a rank that has joined calls the hook outside backward
            _compat.after_backward(interruptible(gradients.end_step))
    return handle.future(inline)


@torch.compiler.disable
def _hook_for_python_reducer(state: HookState, bucket):  # type: ignore[no-untyped-def]
    """It gets a gradient and its parameter, and returns nothing, but DDP refuses annotations that say so."""
    assert state.averager is not None
    state.averager.on_gradient(bucket[1])


def _has_foreign_collectives_in_backward(module: torch.nn.Module) -> bool:
    norms = (norm for norm in module.modules() if isinstance(norm, torch.nn.SyncBatchNorm))
    return any(not isinstance(norm.process_group or dist.group.WORLD, ProcessGroup) for norm in norms)


def install(model: torch.nn.parallel.DistributedDataParallel, state: HookState) -> None:
    gradients = state.gradients
    assert gradients is not None
    if _compat.uses_python_reducer(model):
        state.averager = Averager(gradients, 1)
    elif model.find_unused_parameters and not model.static_graph:
        gradients.unused = _compat.unused_parameters(model)
    model.register_comm_hook(state, _hook_for_python_reducer if state.averager else psrt_hook)
    if model.device_type == residents.DEVICE_TYPE and sessions.current().local_size > 1:
        sends_its_map = model.find_unused_parameters or model.static_graph
        if _has_foreign_collectives_in_backward(model.module):
            state.waits_after = lambda bucket: True
        elif sends_its_map and not isinstance(model.process_group, ProcessGroup):
            state.waits_after = dist.GradBucket.is_last
    log_summary(gradients)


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


def gradients_of(
    model: torch.nn.parallel.DistributedDataParallel, compression: Any, module: torch.nn.Module | None = None
) -> Gradients:
    refuse_async("DistributedDataParallel")
    choice = choose_for_gradients(compression)
    gradients = Gradients(psrt_group_for(model.process_group).group, "model", choice)
    module = model.module if module is None else module
    gradients.add(module.named_parameters())
    gradients.claim(_compat.reduced_parameters(model))
    for parameter in _compat.reduced_parameters(model):
        stop_averaging(parameter)
    wrapper = weakref.ref(model)
    gradients.module = weakref.ref(module)
    gradients.is_dropped = lambda: wrapper() is None
    gradients.is_joined = lambda: (alive := wrapper()) is not None and _compat.has_been_joined(alive)
    return steer(gradients)


def register_hook(model: torch.nn.Module, compression: Any = None) -> HookControl:
    """Sends a model's gradients through psrt, whatever its own backend. Call it before training.

    The model is torch's DDP, or one to which `fully_shard` or `replicate` was applied. The result has
    `set_compression`, `attach` and the other methods that psrt's own wrapper adds.
    """
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        return HookControl(register_with_ddp(model, compression, model.module))
    if fsdp.is_sharded(model):
        return HookControl(fsdp.average_shards(model, compression))
    if isinstance(model, torch.nn.Module) and (wrapper := _compat.ddp_of_replicate(model)) is not None:
        return HookControl(register_with_ddp(wrapper, compression, model))
    raise TypeError(
        "register_hook needs a DistributedDataParallel model, or one that fully_shard or replicate was applied to, "
        f"not a {type(model).__name__}"
    )


def register_with_ddp(
    model: torch.nn.parallel.DistributedDataParallel, compression: Any, module: torch.nn.Module
) -> Gradients:
    if sessions.start().engine.waitlisted:
        raise refuse_newcomer()
    gradients = gradients_of(model, compression, module)
    install(model, HookState(gradients))
    if (engine := gradients.group.engine).config.min_workers:
        vars(model)["join_hook"] = functools.partial(_join_hook_while_ranks_last, model, engine.generation)
    return gradients
