"""Every use of torch's private API, and every difference between its versions."""

# torch's stubs do not describe what it keeps private.
# mypy: disable-error-code="override, assignment"

import copy
import datetime
import functools
import importlib
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_leaves

from psrt_autoload.imports import when_imported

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


# Autograd

without_subclass_dispatch = torch._C.DisableTorchFunctionSubclass
backward_pass_number = torch._C._current_graph_task_id  # -1 outside backward
running_autograd_node = torch._C._current_autograd_node


_after_compiled_backward: list[Callable[[], Any]] = []


def is_in_compiled_backward() -> bool:
    return bool(getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "in_compiled_autograd_region", False))


def after_backward(callback: Callable[[], Any]) -> None:
    """When the innermost backward pass ends. Outside backward it raises RuntimeError."""
    if is_in_compiled_backward():
        return _after_compiled_backward.append(callback)
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def last_after_backward(callback: Callable[[], Any]) -> None:
    """Behind the callbacks that the rest of the pass queues, in which FSDP reduces its last gradients."""
    after_backward(callback if is_in_compiled_backward() else lambda: after_backward(callback))


@functools.cache
def run_callbacks_after_compiled_backward() -> None:
    """Compiled autograd drops those that a hook queues outside its graph."""
    compiler = importlib.import_module("torch._dynamo.compiled_autograd").AutogradCompilerInstance
    end_capture = compiler.end_capture

    def end_capture_with_callbacks(self: Any, outputs: Any) -> tuple[Any, Any]:
        run, compiled = end_capture(self, outputs)

        @torch.compiler.disable(recursive=False)
        def run_with_callbacks(*args: Any) -> Any:
            gradients = run(*args)
            while _after_compiled_backward:
                torch.compiler.disable(_after_compiled_backward.pop(0))()
            return gradients

        return run_with_callbacks, compiled

    compiler.end_capture = end_capture_with_callbacks


def _is_called_by(function: str, module: str) -> bool:
    frame: types.FrameType | None = sys._getframe()
    while frame and not (frame.f_code.co_name == function and frame.f_globals.get("__name__", "").endswith(module)):
        frame = frame.f_back
    return frame is not None


# Futures and the profiler

Callback = Callable[[Any], Any]


def intercept_callbacks(intercept: Callable[[Any, Callback, Callable[[Callback], Any]], Any]) -> None:
    """`intercept` gets a future, a callback for it, and the function that adds one."""

    def intercepted(add: Callable[[Any, Callback], Any]) -> Callable[[Any, Callback], Any]:
        return lambda future, callback: intercept(future, callback, functools.partial(add, future))

    native = cast(Any, torch._C.Future)
    native.then, native.add_done_callback = intercepted(native.then), intercepted(native.add_done_callback)


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def end_event_with(event: torch.profiler.record_function, future: Any) -> Any:
    """Returns a future that completes once the event has ended."""
    return event._call_end_callbacks_on_future(future)


# torch.distributed

Rendezvous = Callable[..., Iterator[tuple[dist.Store, int, int]]]
_rendezvous = importlib.import_module("torch.distributed.rendezvous")  # a function of that name hides the module
rendezvous_handlers: dict[str, Rendezvous] = _rendezvous._rendezvous_handlers


def is_checkpoint_thread() -> bool:
    """`async_save` makes its calls there, while the training thread goes on with its own."""
    return threading.current_thread() is not threading.main_thread() and _is_called_by("save", "state_dict_saver")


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
        return [] if _is_called_by("_maybe_attach_flight_recorder", "distributed_c10d") else [torch.device("cpu")]

    def _get_backend(self, device: torch.device) -> Any:
        """torch asks what the native backend for a device can do, and there is none."""
        return _NoBackend()

    # The names that torch used before 2.13.
    _allgather_base = _renamed("all_gather_single")
    _reduce_scatter_base = _renamed("reduce_scatter_single")
    alltoall_base = _renamed("all_to_all_single")
    allgather_into_tensor_coalesced = _renamed("all_gather_single_coalesced")
    reduce_scatter_tensor_coalesced = _renamed("reduce_scatter_single_coalesced")


def let_psrt_groups_answer() -> None:
    """Before 2.14, torch keeps these two functions to its own backends, and does not ask the group."""
    if hasattr(dist, "set_timeout"):
        return
    c10d = cast(Any, dist.distributed_c10d)
    torchs_barrier, torchs_set_timeout = c10d.monitored_barrier, c10d._set_pg_timeout

    @functools.wraps(torchs_barrier)
    def monitored_barrier(group: Any = None, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        if not isinstance(own := group or dist.group.WORLD, ProcessGroup):
            return cast(None, torchs_barrier(group, timeout, wait_all_ranks))
        timeout = datetime.timedelta(seconds=timeout) if isinstance(timeout, int | float) else timeout
        cast(Any, own).monitored_barrier(timeout or dist.default_pg_timeout, wait_all_ranks=wait_all_ranks)

    @functools.wraps(torchs_set_timeout)
    def set_timeout(timeout: datetime.timedelta, group: Any = None) -> None:
        own: Any = group or dist.group.WORLD
        own.set_timeout(timeout) if isinstance(own, ProcessGroup) else torchs_set_timeout(timeout, group)

    dist.monitored_barrier = c10d.monitored_barrier = monitored_barrier
    c10d._set_pg_timeout = set_timeout


# Checkpoints


def watch_state_dicts(on_save: Callable[[Any, Any], None], on_load: Callable[[Any, Any], None]) -> None:
    """Each gets any module with its metadata, and `on_load` also any optimizer with its dictionary.

    Hooks would miss what is loaded before a wrapper exists, and make a pickled module need psrt.
    """
    module_class, optimizer_class = cast(Any, torch.nn.Module), cast(Any, torch.optim.Optimizer)
    save, load = module_class._save_to_state_dict, module_class._load_from_state_dict
    load_optimizer = optimizer_class.load_state_dict

    @functools.wraps(save)
    def watched_save(self: Any, destination: Any, prefix: str, keep_vars: bool) -> None:
        on_save(self, getattr(destination, "_metadata", {}).get(prefix[:-1], {}))
        save(self, destination, prefix, keep_vars)

    @functools.wraps(load)
    def watched_load(self: Any, state_dict: Any, prefix: str, local_metadata: Any, *args: Any, **kwargs: Any) -> None:
        on_load(self, local_metadata or {})
        load(self, state_dict, prefix, local_metadata, *args, **kwargs)

    @functools.wraps(load_optimizer)
    def watched_load_optimizer(self: Any, state_dict: Any) -> None:
        load_optimizer(self, state_dict)
        on_load(self, state_dict)

    module_class._save_to_state_dict, module_class._load_from_state_dict = watched_save, watched_load
    optimizer_class.load_state_dict = watched_load_optimizer


@untraced
def is_priming_optimizer() -> bool:
    """To create an optimizer's state, the checkpoint helpers take one step with zero gradients."""
    return _is_called_by("_init_optim_state", "checkpoint.state_dict")


def extend_checkpoint_helpers(after_get: Callable[..., None], around_set: Callable[..., None]) -> None:
    """They keep only an optimizer's "state" and "param_groups".

    `after_get(optimizers, state, is_full)` may add to a result. `around_set(optimizers, state, from_rank_0, load)`
    calls `load` with what torch is to see.
    """
    when_imported("torch.distributed.checkpoint.state_dict", lambda module: _extend(module, after_get, around_set))


def _extend(helpers: Any, after_get: Callable[..., None], around_set: Callable[..., None]) -> None:
    get, load = helpers._get_optim_state_dict, helpers._load_optim_state_dict

    def get_with_extras(model: Any, optimizers: Any, info: Any) -> Any:
        state = get(model, optimizers, info)
        if info.handle_optim and not _is_called_by("load_with_extras", __name__):
            after_get(optimizers, state, info.full_state_dict)
        return state

    def load_with_extras(model: Any, optimizers: Any, state: Any, info: Any) -> None:
        if info.handle_optim:
            around_set(optimizers, state, info.broadcast_from_rank0, lambda own: load(model, optimizers, own, info))

    helpers._get_optim_state_dict, helpers._load_optim_state_dict = get_with_extras, load_with_extras


def before_checkpoint_loads(prepare: Callable[[Any, list[tuple[Any, ...]]], None]) -> None:
    """`prepare` gets the dictionary that `dcp.load` is to fill, and the path of keys to each value that is stored."""
    when_imported("torch.distributed.checkpoint.default_planner", lambda m: _prepare_in(m.DefaultLoadPlanner, prepare))


def _prepare_in(planner: Any, prepare: Callable[[Any, list[tuple[Any, ...]]], None]) -> None:
    set_up = planner.set_up_planner

    def set_up_prepared(self: Any, state_dict: Any, metadata: Any = None, *args: Any, **kwargs: Any) -> None:
        if self.flatten_state_dict and isinstance(getattr(metadata, "planner_data", None), dict):
            stored = metadata.state_dict_metadata
            paths = [(*path, stored[key]) for key, path in metadata.planner_data.items() if key in stored]
            prepare(state_dict, [(*path, _room_for(described)) for *path, described in paths if _is_psrts(path)])
        set_up(self, state_dict, metadata, *args, **kwargs)

    planner.set_up_planner = set_up_prepared


def _is_psrts(path: list[Any]) -> bool:
    return any(str(key).startswith("psrt") for key in path)


def _room_for(described: Any) -> torch.Tensor | None:
    is_tensor = hasattr(described, "properties")
    return torch.empty(described.size, dtype=described.properties.dtype, device="cpu") if is_tensor else None


# DistributedDataParallel


@functools.cache
def _gloo_group_of_one() -> Any:
    gloo = cast(Any, dist).ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._threads = [gloo.create_device(hostname="127.0.0.1")], 1
    return gloo(dist.HashStore(), 0, 1, options)


def let_reducers_read_python_work() -> None:
    """For `join(divide_by_initial_world_size=False)`, which needs to know how many ranks are still training.

    The reducer calls `Work.result()` from C++, where a backend written in Python cannot answer, and then hangs.
    Gloo's work is native, and a sum over one rank returns its input.
    """
    reducer_class = cast(Any, dist).Reducer
    set_work = reducer_class._set_forward_pass_work_handle

    def set_native_work(reducer: Any, work: Any, divides_by_initial_size: bool) -> None:
        if isinstance(work, Work) and not divides_by_initial_size:
            work = _gloo_group_of_one().allreduce([work.result()[0].cpu()])
        set_work(reducer, work, divides_by_initial_size)

    reducer_class._set_forward_pass_work_handle = set_native_work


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


@functools.cache
def count_active_ranks_for(state_of: Callable[[Any], Any]) -> None:
    """torch divides by the ranks that are still training only without a hook. A hook's state gets `active_ranks`."""
    ddp: Any = torch.nn.parallel.DistributedDataParallel
    check = ddp._check_global_requires_backward_grad_sync

    def check_and_count(self: Any, is_joined_rank: bool) -> Any:
        counts = not (is_joined_rank or self._divide_by_initial_world_size)
        if (state := state_of(self)) is not None:
            state.active_ranks = _count_active_ranks(self) if counts else None
        return None if state is not None and counts else check(self, is_joined_rank)

    ddp._check_global_requires_backward_grad_sync = check_and_count


def _count_active_ranks(model: torch.nn.parallel.DistributedDataParallel) -> Callable[[], int]:
    """In place of the all-reduce by which DDP tells the ranks that have joined whether backward will communicate."""
    count = torch.full((1,), float(model.require_backward_grad_sync), device=model.device)
    work = dist.all_reduce(count, group=model.process_group, async_op=True)
    return functools.cache(lambda: work.wait() and int(count))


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
    def has_all_reduce_hook(self) -> bool:
        return bool(getattr(self.key, "_all_reduce_hook", None))

    def reshard(self) -> None:
        """The model has `parameters` again afterwards, in place of any that were gathered."""
        self.key.reshard()
        for parameter in self.key.fsdp_params:
            parameter.reset_sharded_param()


def post_accumulate_hooks(parameter: torch.Tensor) -> dict[Any, Callable[..., Any]]:
    return parameter._post_accumulate_grad_hooks or {}


def _groups_in(states: Iterable[Any]) -> Iterator[Any]:
    for state in states:
        groups = getattr(state, "_fsdp_param_groups", None)
        yield from filter(None, [state._fsdp_param_group] if groups is None else groups)


def fsdp_groups(model: Any) -> list[FsdpGroup]:
    """Each once, though modules that were sharded as a list share theirs."""
    states = dict.fromkeys(module._get_fsdp_state() for module in model.modules() if is_fully_sharded(module))
    return list(map(FsdpGroup, _groups_in(states)))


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


@functools.cache
def before_fsdp_reduces(callback: Callable[[FsdpGroup], None]) -> None:
    """In the backward passes that add to the shards' gradients."""
    group_class = importlib.import_module("torch.distributed.fsdp._fully_shard._fsdp_param_group").FSDPParamGroup
    post_backward = group_class.post_backward

    @functools.wraps(post_backward)
    def announced(self: Any, *args: Any) -> None:
        if self.reduce_grads and (self.all_reduce_grads or FsdpGroup(self).replicas is None):
            callback(FsdpGroup(self))
        post_backward(self, *args)

    group_class.post_backward = announced


@functools.cache
def after_fsdp_reduces(callback: Callable[[], None]) -> None:
    """Once it has called the post-accumulate hooks of a group's shards, if any."""
    group_class = importlib.import_module("torch.distributed.fsdp._fully_shard._fsdp_param_group").FSDPParamGroup
    _call_after(group_class, "post_backward", lambda _: callback())


@functools.cache
def after_fsdp_resets_parameter(follow: Callable[[torch.Tensor, torch.Tensor], None]) -> None:
    """Passes a shard's parameter as it was and as it is, since loading and `to()` may replace it."""
    parameter_class = importlib.import_module("torch.distributed.fsdp._fully_shard._fsdp_param").FSDPParam
    reset = parameter_class.reset_sharded_param

    @functools.wraps(reset)
    def reset_and_follow(self: Any) -> None:
        old = self.sharded_param
        reset(self)
        follow(old, self.sharded_param)

    parameter_class.reset_sharded_param = reset_and_follow


@functools.cache
def after_fsdp_backward(callback: Callable[[list[torch.Tensor], bool], None]) -> None:
    """Passes the parameters that FSDP has not reduced, and whether `finalize_backward()` is yet to come.

    Pipeline schedules get here outside backward too.
    """
    state_class = importlib.import_module(FSDP_STATE_MODULE).FSDPState

    def call_after(method: str, is_final: bool) -> None:
        finish = getattr(state_class, method)

        @functools.wraps(finish)
        def finish_and_call(self: Any, **options: Any) -> None:
            finish(self, **options)
            goes_on = not is_final and bool(getattr(self._state_ctx, "manual_backward_finalization_active", False))
            groups = _groups_in(self._state_ctx.all_states)
            holding = (group for group in groups if goes_on or not (group.reduce_grads and group.all_reduce_grads))
            callback([each.sharded_param for group in holding for each in group.fsdp_params], goes_on)

        setattr(state_class, method, finish_and_call)

    call_after("_root_post_backward_final_callback", is_final=False)
    if hasattr(state_class, "finalize_backward"):
        call_after("finalize_backward", is_final=True)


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
_UNSCALES = "_step_supports_amp_scaling"


class ScaledOptimizer:
    """Mixed into an optimizer's class. A GradScaler asks it one thing, just before it looks for overflows."""

    _plain_class: type[Any]

    _unscales_in_step = True

    def _before_overflow_check(self) -> None:
        pass

    def _after_scaler_step(self) -> None:
        pass

    @property
    def _step_supports_amp_scaling(self) -> bool:
        if _is_called_by("step", "grad_scaler"):
            self._before_overflow_check()
        return self._unscales_in_step and bool(vars(self).get(_UNSCALES, getattr(self._plain_class, _UNSCALES, 0)))

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, value: bool) -> None:
        vars(self)[_UNSCALES] = value


@functools.cache
def average_before_unscaling() -> None:
    """`unscale_` looks for overflows too, and asks the optimizer nothing."""
    scaler_class: Any = torch.amp.GradScaler
    unscale = scaler_class.unscale_

    @functools.wraps(unscale)
    def unscale_averaged(self: Any, optimizer: Any) -> None:
        if isinstance(optimizer, ScaledOptimizer) and self.is_enabled() and not _is_called_by("step", "grad_scaler"):
            optimizer._before_overflow_check()
        unscale(self, optimizer)

    scaler_class.unscale_ = unscale_averaged


@functools.cache
def report_scaler_steps() -> None:
    """An optimizer hears nothing of a step that a GradScaler skips."""
    scaler_class: Any = torch.amp.GradScaler
    step = scaler_class.step

    @functools.wraps(step)
    def reported_step(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        result = step(self, optimizer, *args, **kwargs)
        if isinstance(optimizer, ScaledOptimizer):
            optimizer._after_scaler_step()
        return result

    scaler_class.step = reported_step


def mark_as_wrapped(step: Callable[..., Any], earlier: Callable[..., Any] | None) -> None:
    """torch reads these marks to see that a step is already wrapped for its hooks and its schedulers."""
    vars(step).update({key: True for key in getattr(earlier, "__dict__", ()) if key.startswith("_wrapped")})
    vars(step)["hooked"] = True


def mark_as_stepped(optimizer: Any) -> None:
    """For learning-rate schedulers."""
    optimizer._opt_called = True


# Scripts that do not mention psrt


def _call_after(owner: Any, name: str, callback: Callable[..., object]) -> None:
    """`callback` gets the first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def followed(first: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(first, *args, **kwargs)
        callback(first)
        return result

    setattr(owner, name, followed)


def after_default_group_starts(callback: Callable[[], None]) -> None:
    """However `init_process_group` was imported."""
    _call_after(dist.distributed_c10d, "_update_default_pg", lambda group: None if group is None else callback())


def before_default_group_ends(callback: Callable[[], object]) -> None:
    """While its connections are open, however `destroy_process_group` was imported."""
    group_class = cast(Any, dist.ProcessGroup)
    shutdown = group_class.shutdown

    def announced(self: Any) -> None:
        if _is_destroying_all_groups(sys._getframe(1)):
            callback()
        shutdown(self)

    group_class.shutdown = announced


def _is_destroying_all_groups(caller: types.FrameType) -> bool:
    return caller.f_code.co_name == "destroy_process_group" and caller.f_locals.get("group") in (None, dist.group.WORLD)


@functools.cache
def when_ddp_trains(callback: Callable[[Any], None]) -> None:
    """In each forward pass with gradients, after any hook that DDP adds itself; and at `join()`."""
    ddp, call = torch.nn.parallel.DistributedDataParallel, untraced(callback)
    _call_after(ddp, "_pre_forward", lambda model: torch.is_grad_enabled() and call(model))
    _call_after(ddp, "join_hook", callback)


def divert_comm_hooks(takes: Callable[[Any, Any, Any], bool]) -> None:
    """`takes` gets the model, the state and the hook, and says whether DDP is to see nothing of them."""
    ddp: Any = torch.nn.parallel.DistributedDataParallel
    register, register_builtin = ddp.register_comm_hook, ddp._register_builtin_comm_hook

    @functools.wraps(register)
    def diverted(self: Any, state: Any, hook: Any) -> None:
        if not takes(self, state, hook):
            register(self, state, hook)

    @functools.wraps(register_builtin)
    def diverted_builtin(self: Any, comm_hook_type: Any) -> None:
        hooks = importlib.import_module("torch.distributed.algorithms.ddp_comm_hooks.default_hooks")
        if not takes(self, self.process_group, getattr(hooks, f"{comm_hook_type.name.lower()}_hook")):
            register_builtin(self, comm_hook_type)

    ddp.register_comm_hook, ddp._register_builtin_comm_hook = diverted, diverted_builtin


def hide_comm_hook(model: torch.nn.parallel.DistributedDataParallel) -> None:
    """The reducer has it by now. The list would make a pickled model need psrt."""
    model._comm_hooks.pop()


def timeout_of(group: Any) -> float:
    """In seconds, or 0 if its backends do not tell."""
    options = (getattr(group._get_backend(device), "options", None) for device in group._device_types)
    return max((float(each._timeout.total_seconds()) for each in options if each), default=0.0)


def comm_hook_of(model: torch.nn.parallel.DistributedDataParallel) -> str:
    if model._delay_all_reduce_all_params:
        return "delay_all_reduce_named_params"
    return str(model._get_ddp_logging_data().get("comm_hook", ""))


def before_ddp_broadcasts_weights(to_skip: Callable[[torch.nn.Module, dict[str, Any], Any], Iterable[str]]) -> None:
    """`to_skip` gets the module, the tensors that would be sent and the process group, and returns names."""
    ddp: Any = sys.modules[torch.nn.parallel.DistributedDataParallel.__module__]
    broadcast = ddp._sync_module_states

    def broadcast_the_rest(module: Any, process_group: Any, params_and_buffers_to_ignore: Any, **options: Any) -> None:
        named = [
            *module.named_parameters(),
            *(module.named_buffers() if options.get("broadcast_buffers", True) else ()),
        ]
        sent = {name: tensor for name, tensor in named if name not in params_and_buffers_to_ignore}
        skipped = {*params_and_buffers_to_ignore, *to_skip(module, sent, process_group)}
        broadcast(module=module, process_group=process_group, params_and_buffers_to_ignore=skipped, **options)

    ddp._sync_module_states = broadcast_the_rest


def before_fsdp_forward(callback: Callable[[torch.nn.Module | None], None]) -> None:
    """Of a root module, which it passes the first time."""
    state_class = importlib.import_module(FSDP_STATE_MODULE).FSDPState
    lazy_init = state_class._lazy_init

    @functools.wraps(lazy_init)
    def announced(self: Any) -> None:
        if self._is_root is not False:
            callback(None if self._is_root else self._modules[0])
        lazy_init(self)

    state_class._lazy_init = announced


def after_optimizer_gains_parameters(callback: Callable[[Any], None]) -> None:
    _call_after(torch.optim.Optimizer, "add_param_group", untraced(callback))


def when_scaler_scales(callback: Callable[[Any], None]) -> None:
    call = untraced(callback)
    _call_after(torch.amp.GradScaler, "scale", call)
    when_imported(
        "torch.distributed.fsdp.sharded_grad_scaler", lambda m: _call_after(m.ShardedGradScaler, "scale", call)
    )
