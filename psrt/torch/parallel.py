"""torch's DistributedDataParallel, with gradients that travel through psrt's servers."""

import inspect
from typing import Any

import torch
import torch.distributed as dist

from psrt.errors import SetupError
from psrt.torch import _compat
from psrt.torch._adapters.ddp import HookState, refuse_join, register, start, synchronizer_of
from psrt.torch._adapters.elastic_ddp import AnsweredLocally, copy_from_rank_0
from psrt.torch._adapters.fsdp import is_sharded
from psrt.torch._adapters.model_steps import pace_of_model
from psrt.torch._c10d import lifecycle
from psrt.torch._c10d.backend import psrt_group_for
from psrt.torch._lockstep.batches import batch_bytes
from psrt.torch._replica.choice import choose_for_gradients, choose_for_model
from psrt.torch._replica.copies import is_same_everywhere
from psrt.torch._runtime import sessions
from psrt.torch._synchronizer.control import PaceControl
from psrt.torch._synchronizer.summary import log_unused_compression
from psrt.torch._synchronizer.synchronizer import Synchronizer

__all__ = ["DistributedDataParallel"]

_TorchDDP = torch.nn.parallel.DistributedDataParallel
_MIN_BUCKET_BYTES = 1 << 20
_MIN_EXACT_BUCKET_BYTES = 2 << 20  # exact gradients suggest a fast link, on which a bucket's own cost shows


def _bucket_mb(module: torch.nn.Module, is_exact: bool) -> int:
    known = (p for p in module.parameters() if p.requires_grad and not torch.nn.parameter.is_lazy(p))
    # Whole, since with delayed parameters older torch passes it on as a count of bytes.
    least = _MIN_EXACT_BUCKET_BYTES if is_exact else _MIN_BUCKET_BYTES
    return round(batch_bytes(sum(parameter.nbytes for parameter in known), least) / 2**20)


class DistributedDataParallel(_compat.Ddp, PaceControl):
    """Takes every argument of torch's class, and calls `psrt.torch.init()` if need be.

    `compression` is a spec string such as "rotate:bits=2". It defaults to `PSRT_COMPRESSION`, and then to "none".
    With a `pace`, such as "auto", machines take local steps. It defaults to `PSRT_PACE`, and then to lockstep.
    """

    _has_chosen_hook, _pace = False, None

    def __init__(
        self, module: torch.nn.Module, *args: Any, compression: Any = None, pace: Any = None, **kwargs: Any
    ) -> None:
        if len(args) > 1 and isinstance(args[1], bool):  # BytePS's order: device_ids, broadcast_buffers, compression
            kwargs["broadcast_buffers"] = args[1]
            args, compression = args[:1], args[2] if len(args) > 2 else compression
        if is_sharded(module):
            raise SetupError("fully_shard takes the place of DDP: call register_hook(model) on the sharded model")
        if compression is not None:
            choose_for_model(compression)  # fail before waiting for the other ranks
        pace_of_model(pace)
        lifecycle.init()
        arguments = inspect.signature(_TorchDDP.__init__).bind(self, module, *args, **kwargs)
        options = arguments.arguments
        if options.get("bucket_cap_mb") is None and not options.get("bucket_cap_mb_list"):
            choice = choose_for_gradients(compression)
            options["bucket_cap_mb"] = _bucket_mb(module, choice.is_exact)
        self._compression, self._pace = compression, pace
        self._default_ranks = options.get("process_group") in (None, dist.group.WORLD)
        self._elastic = self._default_ranks and bool(sessions.current().engine.config.min_workers)
        if self._elastic:
            options["process_group"] = AnsweredLocally(bool(options.get("static_graph")))
        elif options.get("device_mesh") is None:
            options["process_group"] = psrt_group_for(options.get("process_group"))
            if options.get("init_sync", True) and is_same_everywhere(module, options["process_group"]):
                options["init_sync"] = False  # on a slow link, one copy of the model takes as long as many steps
        _TorchDDP.__init__(*arguments.args, **arguments.kwargs)
        self._hook_state = HookState(synchronizer_of(self, compression, pace, module))
        if self._elastic and options.get("init_sync", True):
            members = (*module.named_parameters(), *module.named_buffers())
            self._copy_by_name([(name, value) for name, value in members if name not in self.parameters_to_ignore])

    def _copy_by_name(self, named: list[tuple[str, torch.Tensor]]) -> None:
        table = self._synchronizer.table
        copy_from_rank_0(table.group, [(f"{table.prefix}/{name} (value)", value) for name, value in named])

    def _copies_buffers_by_name(self) -> bool:
        return self._elastic

    def synchronize(self) -> None:
        """Does nothing: gradients are final when `backward()` returns. BytePS's class has this method."""

    @property
    def _synchronizer(self) -> Synchronizer:  # type: ignore[override]
        """A copy of the wrapper gets its own only when it is used."""
        if self._hook_state.synchronizer is None:
            self._hook_state.synchronizer = synchronizer_of(self, self._compression, self._pace, self.module)
        return self._hook_state.synchronizer

    def _install_hook(self) -> None:
        """torch allows one hook, so psrt's waits until training starts, in case the user has their own."""
        if self._has_chosen_hook:
            return
        self._has_chosen_hook = True
        table = self._synchronizer.table
        if not self._takes_a_hook():
            if self._synchronizer.pacer:
                raise SetupError("a pace needs psrt's comm hook, and this model has another or delays its all-reduce")
            return log_unused_compression(table, "another hook or torch itself averages the gradients")
        register(self, self._hook_state)
        start(self._hook_state)

    def join_hook(self, **kwargs: Any) -> Any:
        if self._elastic:
            raise refuse_join()
        self._install_hook()  # a rank without a single batch never runs forward
        return super().join_hook(**kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        lifecycle.init()
        super().__setstate__({**state, "_has_chosen_hook": False})
