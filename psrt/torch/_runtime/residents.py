"""Which tensors stay on their GPU, and what a job's process keeps there."""

import os
import threading

import torch
import torch.distributed as dist

from psrt import _native
from psrt.cuda.device import Device, Event
from psrt.cuda.gpu import Gpu
from psrt.cuda.machine import Machine
from psrt.cuda.pipeline import KINDS, DeviceTensor, Pipeline, Share
from psrt.errors import SetupError
from psrt.log import logger
from psrt.torch import _compat
from psrt.torch._runtime.buffers import check_dense, dtype_name
from psrt.torch._runtime.kernel_status import KernelStatus
from psrt.torch._runtime.store import SchedulerStore
from psrt.worker.engine import Engine

DEVICE_TYPE = "cuda"
CAPTURED = "a CUDA graph is being captured, and cannot replay psrt's exchange, which runs on the host"


def open_device(place: torch.device) -> Device:
    return Gpu(place, _compat.nccl_group)


def is_capturing(place: torch.device) -> bool:
    return place.type == "cuda" and torch.cuda.is_current_stream_capturing()


def machine_store(engine: Engine, purpose: str = "GPUs") -> dist.Store:
    """In an anonymous file. NCCL's threads poll their store until the process ends, so it cannot be one in Python."""
    config, scheduler = engine.config, SchedulerStore(engine, f"{purpose} {engine.generation}")
    keys = [f"store of machine {config.machine} for {local_rank}" for local_rank in range(config.local_size)]
    if config.local_rank == 0:
        descriptor = _native.anonymous_file("psrt-machine-store")
        for key in keys[1:]:
            scheduler.set(key, f"/proc/{os.getpid()}/fd/{descriptor}")
    else:
        descriptor = os.open(scheduler.get(keys[config.local_rank]), os.O_RDWR)
        scheduler.delete_key(keys[config.local_rank])  # a later machine may have this one's id
    return dist.FileStore(f"/proc/self/fd/{descriptor}")


class Accelerator:
    """The first GPU that a process sends from."""

    def __init__(self, engine: Engine, place: torch.device) -> None:
        self.engine, self.place, self.told_of_others = engine, place, False
        self.device = open_device(place)
        self.pipeline = Pipeline(self.device, lambda: engine.core)
        self.kernels = KernelStatus(engine, self.pipeline)
        self.machine: Machine | None = None

    def join_machine(self, seconds: float) -> Machine:
        """All of the machine's ranks call it at the same point."""
        if self.machine is None:
            config = self.engine.config
            # So that psrt's own timeout, which names the late rank, comes before NCCL's.
            patience = 2 * max(seconds, config.timeout)
            group = self.device.process_group(
                machine_store(self.engine), config.local_rank, config.local_size, patience
            )
            self.machine = Machine(self.device, group)
        return self.machine

    def _abort(self) -> None:
        self.close(failed=True)

    def hold(
        self, source: torch.Tensor, out: torch.Tensor, has_kernels: bool, reduced: tuple[Share, Event] | None = None
    ) -> DeviceTensor:
        """As the calling thread's stream will leave it. It keeps its memory if the tensors are given other data."""
        if reduced:  # each time, since a job that resumes has another core
            self.engine.core.on_failure = self._abort
        share, ready = reduced or (None, self.device.mark())
        flat = source.detach().view(-1)
        target = flat if out is source else out.detach().view(-1)
        return DeviceTensor(self.pipeline.queues, flat, target, ready, has_kernels, share)

    def close(self, failed: bool) -> None:
        self.pipeline.close(failed)
        machine, self.machine = self.machine, None
        if machine:
            machine.close(failed)


_lock = threading.Lock()
_first: Accelerator | None = None


def accelerator_for(engine: Engine, place: torch.device) -> Accelerator | None:
    global _first
    if place.type != DEVICE_TYPE or not engine.config.gpu_pipeline:
        return None
    if is_capturing(place):
        raise SetupError(f"{CAPTURED}: capture only the model's forward and backward, as make_graphed_callables does")
    with _lock:
        if _first is None or _first.engine is not engine:
            close(failed=False)
            _first = Accelerator(engine, place)
        if place != _first.place and not _first.told_of_others:
            _first.told_of_others = True
            logger.warning("this rank's kernels run on %s, so tensors on other GPUs go through the host", _first.place)
        return _first if place == _first.place else None


def after_step() -> None:
    if _first:
        _first.kernels.follow_others()


def close(failed: bool) -> None:
    global _first
    first, _first = _first, None
    if first:
        first.close(failed)


def can_stay(tensor: torch.Tensor) -> bool:
    return tensor.dtype in KINDS and tensor.numel() > 0 and tensor.is_contiguous() and not tensor.is_neg()


def resident(engine: Engine, tensor: torch.Tensor, out: torch.Tensor, specs: set[str]) -> DeviceTensor | None:
    """For a call that has no common order. None if the calling thread has to copy the tensor to the host."""
    if not isinstance(tensor, torch.Tensor) or tensor.device.type != DEVICE_TYPE:
        return None
    tensor, out = check_dense(tensor), check_dense(out)
    alike = (out.device, out.dtype, out.numel()) == (tensor.device, tensor.dtype, tensor.numel())
    if not (alike and can_stay(tensor) and can_stay(out) and (accelerator := accelerator_for(engine, tensor.device))):
        return None
    codecs = frozenset((spec, dtype_name(tensor)) for spec in specs)
    return accelerator.hold(tensor, out, specs != {"none"} and accelerator.kernels.allows(codecs))
