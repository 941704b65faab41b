"""What psrt reads or overrides of torch's private API. What it changes there is in `_patches`."""

# torch's stubs do not describe what it keeps private.
# mypy: disable-error-code="override, assignment"

import copy
import datetime
import importlib
import itertools
import operator
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_leaves

__all__ = ["tree_leaves"]

_Function = TypeVar("_Function", bound=Callable[..., Any])


def untraced(function: _Function) -> _Function:
    """As `torch.compiler.disable`, but it imports dynamo only when called: that is slow, and reads variables."""
    return cast(_Function, torch._disable_dynamo(function))


class BatchNorm(_BatchNorm):
    def _check_input_dim(self, input: torch.Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"expected at least 2D input, not {input.dim()}D")


def wraps_other_tensors(tensor: torch.Tensor) -> bool:
    """Such a subclass, as for quantized weights, has no memory of its own."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def version_of(tensor: torch.Tensor) -> int:
    """It counts the changes in place, except those through `.data`."""
    return tensor._version


def end_to_end(tensors: list[torch.Tensor]) -> tuple[torch.Tensor, Sequence[torch.Tensor]]:
    """A flat copy of them all, and a view of it in the shape of each."""
    flat = torch._utils._flatten_dense_tensors(tensors)
    flat = flat.clone() if len(tensors) == 1 else flat  # that one is not copied
    views = torch._utils._unflatten_dense_tensors(flat, tensors)
    if not all(map(torch.Tensor.numel, views)):  # an empty one has lost its shape
        views = list(map(torch.Tensor.view_as, views, tensors))
    return flat, views


@torch.no_grad()
def copy_each(sources: list[torch.Tensor], targets: list[torch.Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


@torch.no_grad()
def add_each(sources: list[torch.Tensor], targets: list[torch.Tensor]) -> None:
    torch._foreach_add_(targets, sources)


def norms(tensors: list[torch.Tensor]) -> torch.Tensor:
    wide = torch.promote_types(tensors[0].dtype, torch.float32)
    return torch.stack(torch._foreach_norm(tensors, dtype=wide))


# Autograd

without_subclass_dispatch = torch._C.DisableTorchFunctionSubclass
backward_pass_number = torch._C._current_graph_task_id  # -1 outside backward
running_autograd_node = torch._C._current_autograd_node


after_compiled_backward: list[Callable[[], Any]] = []


def is_in_compiled_backward() -> bool:
    return bool(getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "in_compiled_autograd_region", False))


def after_backward(callback: Callable[[], Any]) -> None:
    """When the innermost backward pass ends. Outside backward it raises RuntimeError."""
    if is_in_compiled_backward():
        return after_compiled_backward.append(callback)
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def last_after_backward(callback: Callable[[], Any]) -> None:
    """Behind the callbacks that the rest of the pass queues, in which FSDP reduces its last gradients."""
    after_backward(callback if is_in_compiled_backward() else lambda: after_backward(callback))


def frame_named(module: str, function: str) -> types.FrameType | None:
    frame: types.FrameType | None = sys._getframe()
    while frame and not (frame.f_code.co_name == function and frame.f_globals.get("__name__") == module):
        frame = frame.f_back
    return frame


# The profiler


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def end_event_with(event: torch.profiler.record_function, future: Any) -> Any:
    """Returns a future that completes once the event has ended."""
    return event._call_end_callbacks_on_future(future)


# torch.distributed


def premul_factor(op: dist.ReduceOp) -> Any:
    return cast(Any, op).__getstate__()[1]


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def innermost(store: dist.Store) -> dist.Store:
    return innermost(store.underlying_store) if isinstance(store, dist.PrefixStore) else store


def store_for_another_thread() -> dist.Store:
    """While one thread waits in a TCPStore, no other can use that connection. torch 2.7 cannot open a second."""
    store = default_store()
    return store.clone() if isinstance(innermost(store), dist.TCPStore) and hasattr(store, "clone") else store


def ranks_of(group: dist.ProcessGroup | None) -> list[int]:
    """Empty unless torch has made the group."""
    return list(dist.distributed_c10d._world.pg_group_ranks.get(cast(Any, group), ()))


def timeout_of(group: Any) -> float:
    """In seconds, or 0 if its backends do not tell."""
    options = (getattr(group._get_backend(device), "options", None) for device in group._device_types)
    return max((float(each._timeout.total_seconds()) for each in options if each), default=0.0)


def list_ranks(group: dist.ProcessGroup, ranks: list[int]) -> None:
    """torch's functions take only groups that it has a table of ranks for."""
    dist.distributed_c10d._world.pg_group_ranks[group] = {rank: position for position, rank in enumerate(ranks)}


def group_over(backend: Any, store: dist.Store, kind: str, device_type: str) -> dist.ProcessGroup:
    """`new_group` would need a default group, and would change the names of the groups that the script makes later."""
    group: Any = cast(Any, dist).ProcessGroup(store, backend.rank(), backend.size())
    group._set_default_backend(backend_type := getattr(dist.ProcessGroup.BackendType, kind))
    group._register_backend(torch.device(device_type), backend_type, backend)
    return cast(dist.ProcessGroup, group)


def nccl_group(store: dist.Store, rank: int, size: int, seconds: float) -> dist.ProcessGroup:
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options._timeout = datetime.timedelta(seconds=seconds)
    return group_over(dist.ProcessGroupNCCL(store, rank, size, options), store, "NCCL", "cuda")


class Work(dist.Work):
    def sender(self) -> int:
        """Its position in the group."""
        raise NotImplementedError

    def _source_rank(self) -> int:
        return self.sender()


def _renamed(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self, name)(*args, **kwargs)


class _NoBackend:
    supports_splitting = supports_coalescing = supports_time_estimate = supports_shrinking = False

    def _set_sequence_number_for_group(self) -> None:
        pass


class ProcessGroup(dist.ProcessGroup):
    @property
    def _device_types(self) -> list[torch.device]:
        """Where torch puts the tensors of objects and barriers. Its flight recorder takes only native backends."""
        is_recorder = frame_named("torch.distributed.distributed_c10d", "_maybe_attach_flight_recorder")  # from 2.14
        return [] if is_recorder else [torch.device("cpu")]

    def _get_backend(self, device: torch.device) -> Any:
        """torch asks what the native backend for a device can do, and there is none."""
        return _NoBackend()

    # The names that torch used before 2.13.
    _allgather_base = _renamed("all_gather_single")
    _reduce_scatter_base = _renamed("reduce_scatter_single")
    alltoall_base = _renamed("all_to_all_single")
    allgather_into_tensor_coalesced = _renamed("all_gather_single_coalesced")
    reduce_scatter_tensor_coalesced = _renamed("reduce_scatter_single_coalesced")


# DistributedDataParallel


def reduced_parameters(model: torch.nn.parallel.DistributedDataParallel) -> list[torch.Tensor]:
    return list(model._module_parameters)


def unused_parameters(model: torch.nn.parallel.DistributedDataParallel) -> Callable[[], list[torch.Tensor]]:
    """After a backward pass with `find_unused_parameters`, the function gives those that no rank used."""
    # Taken now, since a hook runs under the reducer's lock.
    uses, parameters = model.reducer._get_local_used_map(), model._build_params_for_reducer()[0]
    return lambda: [parameter for parameter, count in zip(parameters, uses.tolist(), strict=True) if not count]


def has_been_joined(model: torch.nn.parallel.DistributedDataParallel) -> bool:
    """Whether it has entered `join()`, where ranks without batches run no optimizer."""
    return bool(model._join_config.enable)


def uses_python_reducer(model: torch.nn.parallel.DistributedDataParallel) -> bool:
    """It calls the hook with a gradient and its parameter, in place of a bucket."""
    return bool(getattr(model, "_use_python_reducer", False))


def hide_comm_hook(model: torch.nn.parallel.DistributedDataParallel) -> None:
    """The reducer has it by now. The list would make a pickled model need psrt."""
    model._comm_hooks.pop()


def comm_hook_of(model: torch.nn.parallel.DistributedDataParallel) -> str:
    if model._delay_all_reduce_all_params:
        return "delay_all_reduce_named_params"
    return str(model._get_ddp_logging_data().get("comm_hook", ""))


class Ddp(torch.nn.parallel.DistributedDataParallel):
    """Turns DDP's private steps into calls of the three methods that a subclass defines."""

    _hooked = False
    _default_ranks: bool

    def _install_hook(self) -> None:
        raise NotImplementedError

    def _copies_buffers_by_name(self) -> bool:
        raise NotImplementedError

    def _copy_by_name(self, named: list[tuple[str, torch.Tensor]]) -> None:
        raise NotImplementedError

    def _takes_a_hook(self) -> bool:
        return not self._hooked and not self._delay_all_reduce_all_params

    def register_comm_hook(self, state: object, hook: Any) -> None:
        super().register_comm_hook(state, hook)
        self._hooked = True

    def _register_builtin_comm_hook(self, comm_hook_type: Any) -> None:
        super()._register_builtin_comm_hook(comm_hook_type)
        self._hooked = True

    def _sync_module_buffers(self, authoritative_rank: int) -> None:
        if self._copies_buffers_by_name() and not hasattr(self, "buffer_hook"):
            return self._copy_by_name(list(self.named_module_buffers.items()))
        super()._sync_module_buffers(authoritative_rank)

    @untraced
    def _pre_forward(self, *inputs: Any, **kwargs: Any) -> Any:
        prepared = super()._pre_forward(*inputs, **kwargs)
        # A copy that only evaluates, such as an average of weights, may exist on one rank alone.
        if torch.is_grad_enabled():
            self._install_hook()
        return prepared

    def _delayed_all_reduce_hook(self, grad: torch.Tensor) -> torch.Tensor:
        """torch never waits for this sum, and one that passes through the host reaches a GPU only when waited for."""
        assert self._delay_grad_buffer is not None
        dist.all_reduce(self._delay_grad_buffer.div_(self.process_group.size()), group=self.process_group)
        return grad

    def _check_default_group(self) -> None:
        if not self._default_ranks:
            super()._check_default_group()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_hooked": False, "_comm_hooks": []})


# Sharded models


def is_dtensor(tensor: torch.Tensor) -> bool:
    """Without importing the class, which takes long."""
    return hasattr(tensor, "_local_tensor")


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's own memory on this rank, or any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


FSDP_STATE_MODULE = "torch.distributed.fsdp._fully_shard._fsdp_state"


class FsdpShard(NamedTuple):
    """This rank's part of one parameter."""

    key: Any

    @property
    def parameter(self) -> torch.Tensor:
        return cast(torch.Tensor, self.key.sharded_param)

    @property
    def padded(self) -> torch.Tensor:
        """The flat memory that FSDP gathers."""
        return cast(torch.Tensor, self.key._sharded_param_data.detach())

    @property
    def padded_shape(self) -> tuple[int, ...]:
        return tuple(self.key.padded_sharded_param_size)

    @property
    def gathered_dtype(self) -> torch.dtype:
        own, wanted = self.key._sharded_param_data.dtype, getattr(self.key, "param_dtype", None)
        return cast(torch.dtype, wanted or own)


class FsdpReduction(NamedTuple):
    """Of the shards of one group that have gradients."""

    name: str
    shards: list[FsdpShard]
    divisor: float  # which FSDP applies to the result
    may_wait: bool  # nothing reads the result before backward ends, and it goes straight into `.grad`


class FsdpGroup:
    """Parameters that FSDP gathers and reduces together."""

    def __init__(self, group: Any) -> None:
        self.key = group

    @property
    def name(self) -> str:
        return str(self.key._module_fqn or type(self.key.modules[0]).__name__)

    @property
    def parameters(self) -> list[torch.Tensor]:
        """As the optimizer holds them."""
        return [each.sharded_param for each in self.key.fsdp_params]

    @property
    def place(self) -> torch.device:
        return cast(torch.device, self.key.device)

    @property
    def replicas(self) -> Any:
        """Their process group, or None."""
        return getattr(self.key.mesh_info, "replicate_process_group", None)

    @replicas.setter
    def replicas(self, stand_in: Any) -> None:
        """FSDP's own hook for the all-reduce between replicas runs only after that has been paid for."""
        self.key.mesh_info = copy.copy(self.key.mesh_info)
        self.key.mesh_info.replicate_process_group = stand_in

    @property
    def shards(self) -> list[FsdpShard]:
        return list(map(FsdpShard, self.key.fsdp_params))

    @property
    def shard_group(self) -> Any:
        return getattr(self.key.mesh_info, "shard_process_group", None)

    @property
    def is_idle(self) -> bool:
        """Outside forward and backward."""
        return bool(self.key._training_state.name == "IDLE") and backward_pass_number() == -1

    @property
    def gather(self) -> Any:
        """None in torch 2.7."""
        return getattr(self.key, "_all_gather_comm", None)

    @gather.setter
    def gather(self, stand_in: Any) -> None:
        self.key._all_gather_comm = stand_in

    @property
    def scatter(self) -> Any:
        return self.key._reduce_scatter_comm

    @scatter.setter
    def scatter(self, stand_in: Any) -> None:
        self.key._reduce_scatter_comm = stand_in

    @property
    def reads_gradients_at_once(self) -> bool:
        """Or passes them on to another stream or to the host."""
        has_hooks = self.has_all_reduce_hook or any(map(post_accumulate_hooks, self.parameters))
        return has_hooks or self.replicas is not None or any(each.offload_to_cpu for each in self.key.fsdp_params)

    @property
    def has_all_reduce_hook(self) -> bool:
        return bool(getattr(self.key, "_all_reduce_hook", None))

    def reshard(self) -> None:
        """The model has `parameters` again afterwards, in place of any that were gathered."""
        self.key.reshard()
        for parameter in self.key.fsdp_params:
            parameter.reset_sharded_param()


_HOOKS = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")


def with_hooks(parameters: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
    """It runs no Python for the others."""
    return itertools.compress(parameters, map(any, map(_HOOKS, parameters)))


def hooks_of(parameter: torch.Tensor) -> list[Any]:
    """Those that see its gradient."""
    return [hook for hooks in _HOOKS(parameter) if hooks for hook in hooks.values()]


def post_accumulate_hooks(parameter: torch.Tensor) -> dict[Any, Callable[..., Any]]:
    return parameter._post_accumulate_grad_hooks or {}


def groups_in(states: Iterable[Any]) -> Iterator[Any]:
    for state in states:
        groups = getattr(state, "_fsdp_param_groups", None)
        yield from filter(None, [state._fsdp_param_group] if groups is None else groups)


def fsdp_groups(model: Any) -> list[FsdpGroup]:
    """Each once, though modules that were sharded as a list share theirs."""
    states = dict.fromkeys(module._get_fsdp_state() for module in model.modules() if is_fully_sharded(module))
    return list(map(FsdpGroup, groups_in(states)))


def fsdp_names(model: torch.nn.Module, groups: Iterable[FsdpGroup]) -> dict[str, torch.Tensor]:
    """Their part of `named_parameters()`, as that is when no parameter is gathered."""
    shards = {
        getattr(each._module_info.module, each._module_info.param_name): each.sharded_param
        for group in groups
        for each in group.key.fsdp_params
    }
    return {name: shards[parameter] for name, parameter in model.named_parameters() if parameter in shards}


def is_fully_sharded(module: torch.nn.Module) -> bool:
    return hasattr(module, "_get_fsdp_state")


def is_of_fsdp1(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, "_is_flat_param") or hasattr(parameter, "_fsdp_flattened")


def dtensor_of(local: torch.Tensor, mesh: Any, placements: Any, shape: Any, stride: Any) -> torch.Tensor:
    """Around that very memory, which `DTensor.from_local` may copy to the mesh's device."""
    specs = importlib.import_module("torch.distributed.tensor._dtensor_spec")
    spec = specs.DTensorSpec(mesh, placements, specs.TensorMeta(shape, stride, local.dtype))
    dtensor_class = importlib.import_module("torch.distributed.tensor").DTensor
    return cast(torch.Tensor, dtensor_class(local, spec, requires_grad=False))


def ddp_of_replicate(module: torch.nn.Module) -> torch.nn.parallel.DistributedDataParallel | None:
    """The wrapper that the composable `replicate()` keeps, if it was applied to this module."""
    composable: Any = sys.modules.get("torch.distributed._composable.replicate")
    if composable is None or "replicate" not in (composable._get_registry(module) or {}):
        return None
    state = composable.replicate.state(module)
    if not state.has_initialized:
        state.lazy_init()
    return cast(torch.nn.parallel.DistributedDataParallel, state._ddp)


# Optimizers

STEP_HOOKS = "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"


def zero_partition(optimizer: Any) -> dict[torch.Tensor, int]:
    """Of a ZeroRedundancyOptimizer: each parameter's owner, by its position in the group. None under DDP's overlap."""
    return {} if optimizer._overlap_with_ddp else cast(dict[torch.Tensor, int], optimizer._param_to_rank)


def leave_unscaling_to_scaler(optimizer: Any) -> None:
    """A fused optimizer would get scaled gradients, and skip an overflow in silence."""
    optimizer._step_supports_amp_scaling = False


def mark_as_wrapped(step: Callable[..., Any], earlier: Callable[..., Any] | None) -> None:
    """torch reads these marks to see that a step is already wrapped for its hooks and its schedulers."""
    vars(step).update({key: True for key in getattr(earlier, "__dict__", ()) if key.startswith("_wrapped")})
    vars(step)["hooked"] = True


def mark_as_stepped(optimizer: Any) -> None:
    """For learning-rate schedulers."""
    optimizer._opt_called = True
