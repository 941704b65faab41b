"""Every use of torch's private API, and every difference between its versions."""

# torch's stubs do not describe what it keeps private.
# mypy: disable-error-code="override, assignment"

import datetime
import functools
import importlib
import types
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_leaves

__all__ = ["tree_leaves"]


class BatchNorm(_BatchNorm):
    def _check_input_dim(self, input: torch.Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"expected at least 2D input, not {input.dim()}D")


# Autograd

without_subclass_dispatch = torch._C.DisableTorchFunctionSubclass
backward_pass_number = torch._C._current_graph_task_id  # -1 outside backward
running_autograd_node = torch._C._current_autograd_node


def after_backward(callback: Callable[[], object]) -> None:
    """When the innermost backward pass ends. Outside backward it raises RuntimeError."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


# torch.distributed

Rendezvous = Callable[..., Iterator[tuple[dist.Store, int, int]]]
_rendezvous = importlib.import_module("torch.distributed.rendezvous")  # a function of that name hides the module
rendezvous_handlers: dict[str, Rendezvous] = _rendezvous._rendezvous_handlers


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def list_ranks(group: dist.ProcessGroup, ranks: list[int]) -> None:
    """torch's functions take only groups that it has a table of ranks for."""
    dist.distributed_c10d._world.pg_group_ranks[group] = {rank: position for position, rank in enumerate(ranks)}


def nccl_backend(store: dist.Store, rank: int, size: int, seconds: float) -> Any:
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options._timeout = datetime.timedelta(seconds=seconds)
    return NativeBackend(dist.ProcessGroupNCCL(store, rank, size, options))


class NativeBackend:
    """One of torch's own, with the names that its collectives have from 2.13 on."""

    def __init__(self, backend: Any) -> None:
        self.abort, self.shutdown = backend.abort, backend.shutdown
        self.reduce_scatter_single = getattr(backend, "_reduce_scatter_base", None) or backend.reduce_scatter_single
        self.all_gather_single = getattr(backend, "_allgather_base", None) or backend.all_gather_single


class Work(dist.Work):
    source = -1  # the sender's position in the group

    def _source_rank(self) -> int:
        return self.source


def _renamed(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self, name)(*args, **kwargs)


class ProcessGroup(dist.ProcessGroup):
    def _get_backend(self, device: torch.device) -> Any:
        """Given a `device_id`, torch asks whether it can connect that device early."""
        return super()._get_backend(device) if device.type == "cpu" else types.SimpleNamespace(supports_splitting=False)

    # The names that torch used before 2.13.
    _allgather_base = _renamed("all_gather_single")
    _reduce_scatter_base = _renamed("reduce_scatter_single")
    alltoall_base = _renamed("all_to_all_single")
    allgather_into_tensor_coalesced = _renamed("all_gather_single_coalesced")
    reduce_scatter_tensor_coalesced = _renamed("reduce_scatter_single_coalesced")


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


class Ddp(torch.nn.parallel.DistributedDataParallel):
    """Turns DDP's private steps into calls of the four methods that a subclass defines."""

    _hooked = False
    _default_ranks: bool

    def _install_hook(self) -> None:
        raise NotImplementedError

    def _count_active_ranks_with(self, count: Callable[[], int] | None) -> None:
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

    @torch.compiler.disable
    def _pre_forward(self, *inputs: Any, **kwargs: Any) -> Any:
        self._count_active_ranks_with(None)
        prepared = super()._pre_forward(*inputs, **kwargs)
        # A copy that only evaluates, such as an average of weights, may exist on one rank alone.
        if torch.is_grad_enabled():
            self._install_hook()
        return prepared

    def _check_global_requires_backward_grad_sync(self, is_joined_rank: bool) -> Any:
        """torch divides by the ranks that are still training only when it has no hook, so count them here."""
        self._count_active_ranks_with(None)
        if is_joined_rank or self._divide_by_initial_world_size:
            return super()._check_global_requires_backward_grad_sync(is_joined_rank)
        count = torch.full((1,), float(self.require_backward_grad_sync), device=self.device)
        work = dist.all_reduce(count, group=self.process_group, async_op=True)
        self._count_active_ranks_with(functools.cache(lambda: work.wait() and int(count)))
        return None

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


# Optimizers

STEP_HOOKS = "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"
_UNSCALES = "_step_supports_amp_scaling"


class ScaledOptimizer:
    """Mixed into an optimizer's class. A GradScaler asks it one thing, just before it looks for overflows."""

    _plain_class: type[Any]

    def _may_unscale_in_step(self) -> bool:
        raise NotImplementedError

    @property
    def _step_supports_amp_scaling(self) -> bool:
        return self._may_unscale_in_step() and bool(vars(self).get(_UNSCALES, getattr(self._plain_class, _UNSCALES, 0)))

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, value: bool) -> None:
        vars(self)[_UNSCALES] = value


def mark_as_wrapped(step: Callable[..., Any], earlier: Callable[..., Any] | None) -> None:
    """torch reads these marks to see that a step is already wrapped for its hooks and its schedulers."""
    vars(step).update({key: True for key in getattr(earlier, "__dict__", ()) if key.startswith("_wrapped")})
    vars(step)["hooked"] = True


def mark_as_stepped(optimizer: Any) -> None:
    """For learning-rate schedulers."""
    optimizer._opt_called = True
