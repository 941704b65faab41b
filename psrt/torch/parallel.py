"""torch's DistributedDataParallel, with gradients that travel through psrt's servers."""

import functools
import inspect
from typing import Any

import torch
import torch.distributed as dist

from psrt.torch._c10d.backend import psrt_group_for
from psrt.torch._codecs.choice import choose_for_gradients, choose_for_model
from psrt.torch._codecs.control import CompressionControl
from psrt.torch._ddp.elastic import AnsweredLocally, copy_from_rank_0
from psrt.torch._ddp.hook import HookState, gradients_of, psrt_hook
from psrt.torch._gradients.gradients import Gradients
from psrt.torch._runtime import lifecycle, sessions

__all__ = ["DistributedDataParallel"]

_TorchDDP = torch.nn.parallel.DistributedDataParallel
_BUCKETS = 16
_MIN_BUCKET_MB, _MAX_BUCKET_MB = 1.0, 25.0
_MIN_EXACT_BUCKET_MB = 2.0  # exact gradients suggest a fast link, on which a bucket's own cost shows


def _bucket_mb(module: torch.nn.Module, is_exact: bool) -> float:
    """Small enough that most gradients leave during backward. Buckets have no bearing on message sizes."""
    known = (p for p in module.parameters() if p.requires_grad and not torch.nn.parameter.is_lazy(p))
    total_mb = sum(parameter.nbytes for parameter in known) / 2**20
    return min(max(total_mb / _BUCKETS, _MIN_EXACT_BUCKET_MB if is_exact else _MIN_BUCKET_MB), _MAX_BUCKET_MB)


class DistributedDataParallel(_TorchDDP, CompressionControl):
    """Takes every argument of torch's class, and calls `psrt.torch.init()` if need be.

    `compression` is a spec string such as "rotate:bits=2". It defaults to `PSRT_COMPRESSION`, and then to "none".
    """

    def __init__(self, module: torch.nn.Module, *args: Any, compression: Any = None, **kwargs: Any) -> None:
        if len(args) > 1 and isinstance(args[1], bool):  # BytePS's order: device_ids, broadcast_buffers, compression
            kwargs["broadcast_buffers"] = args[1]
            args, compression = args[:1], args[2] if len(args) > 2 else compression
        if compression is not None:
            choose_for_model(compression)  # fail before waiting for the other ranks
        lifecycle.init()
        arguments = inspect.signature(_TorchDDP.__init__).bind(self, module, *args, **kwargs)
        options = arguments.arguments
        if options.get("bucket_cap_mb") is None and not options.get("bucket_cap_mb_list"):
            choice = choose_for_gradients(compression)
            options["bucket_cap_mb"] = _bucket_mb(module, is_exact=choice.rules.text == "none" and not choice.goal)
        self._compression, self._hooked = compression, False
        self._default_ranks = options.get("process_group") in (None, dist.group.WORLD)
        self._elastic = self._default_ranks and bool(sessions.current().engine.config.min_workers)
        if self._elastic:
            options["process_group"] = AnsweredLocally(bool(options.get("static_graph")))
        elif options.get("device_mesh") is None:
            options["process_group"] = psrt_group_for(options.get("process_group"))
        _TorchDDP.__init__(*arguments.args, **arguments.kwargs)
        self._hook_state = HookState(gradients_of(self, compression))
        if self._elastic and options.get("init_sync", True):
            members = (*module.named_parameters(), *module.named_buffers())
            self._copy_by_name([(name, value) for name, value in members if name not in self.parameters_to_ignore])

    def _copy_by_name(self, named: list[tuple[str, torch.Tensor]]) -> None:
        gradients = self._hook_state.gradients or self._idle_gradients()
        copy_from_rank_0(gradients.group, [(f"{gradients.prefix}/{name} (value)", value) for name, value in named])

    def _sync_module_buffers(self, authoritative_rank: int) -> None:
        if self._elastic and not hasattr(self, "buffer_hook"):
            return self._copy_by_name(list(self.named_module_buffers.items()))
        super()._sync_module_buffers(authoritative_rank)

    def synchronize(self) -> None:
        """Does nothing: gradients are final when `backward()` returns. BytePS's class has this method."""

    def register_comm_hook(self, state: object, hook: Any) -> None:
        super().register_comm_hook(state, hook)
        self._hooked = True

    def _register_builtin_comm_hook(self, comm_hook_type: Any) -> None:
        super()._register_builtin_comm_hook(comm_hook_type)
        self._hooked = True

    def _idle_gradients(self) -> Gradients:
        if self._hook_state.gradients is None:
            self._hook_state.gradients = gradients_of(self, self._compression)
        return self._hook_state.gradients.settled()

    def _install_hook(self) -> None:
        """torch allows one hook, so psrt's waits until training starts, in case the user has their own."""
        if self._hooked or self._delay_all_reduce_all_params:
            return
        self._idle_gradients().log_summary()
        self.register_comm_hook(self._hook_state, psrt_hook)

    @torch.compiler.disable
    def _pre_forward(self, *inputs: Any, **kwargs: Any) -> Any:
        self._hook_state.active_ranks = None
        prepared = super()._pre_forward(*inputs, **kwargs)
        # A copy that only evaluates, such as an average of weights, may exist on one rank alone.
        if torch.is_grad_enabled():
            self._install_hook()
        return prepared

    def join_hook(self, **kwargs: Any) -> Any:
        self._install_hook()  # a rank without a single batch never runs forward
        return super().join_hook(**kwargs)

    def _check_global_requires_backward_grad_sync(self, is_joined_rank: bool) -> Any:
        """torch divides by the ranks that are still training only when it has no hook, so count them here."""
        self._hook_state.active_ranks = None
        if is_joined_rank or self._divide_by_initial_world_size:
            return super()._check_global_requires_backward_grad_sync(is_joined_rank)
        count = torch.full((1,), float(self.require_backward_grad_sync), device=self.device)
        work = dist.all_reduce(count, group=self.process_group, async_op=True)
        self._hook_state.active_ranks = functools.cache(lambda: work.wait() and int(count))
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
        lifecycle.init()
        super().__setstate__({**state, "_hooked": False, "_comm_hooks": []})
