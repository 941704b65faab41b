"""Which tensors stay on their GPU, and the one GPU pipeline of a job's process."""

import importlib.util
import os
import threading

import torch
import torch.distributed as dist

from psrt import _native
from psrt.cuda.collectives import buffer_of
from psrt.cuda.device import Collectives, Device
from psrt.cuda.pipeline import DeviceTensor, Pipeline
from psrt.log import logger
from psrt.torch import _compat
from psrt.torch._runtime.buffers import check_dense
from psrt.torch._runtime.store import SchedulerStore
from psrt.worker.engine import Engine

DEVICE_TYPE = "cuda"
_KINDS = {
    torch.float16: _native.Kind.float16,
    torch.bfloat16: _native.Kind.bfloat16,
    torch.float32: _native.Kind.float32,
}
_ON_THE_CPU = "%s, so CUDA tensors are copied whole to the host, and reduced and compressed there"


def _has_cupy() -> bool:
    return importlib.util.find_spec("cupy") is not None


def open_device(device: torch.device) -> Device | None:
    if torch.version.hip or not _has_cupy():
        extra = f"pip install cupy-cuda{(torch.version.cuda or '').partition('.')[0]}x"
        logger.warning(
            _ON_THE_CPU, "there are no kernels for ROCm" if torch.version.hip else f"CuPy is missing ({extra})"
        )
        return None
    try:
        from psrt.cuda.gpu import Gpu

        return Gpu(device, _compat.nccl_backend)
    except Exception as error:  # CuPy has many ways to say that it does not match the CUDA at hand
        logger.warning(_ON_THE_CPU, f"CuPy cannot load psrt's kernels ({' '.join(repr(error).split())[:300]})")
        return None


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


def _connect(engine: Engine, device: Device) -> Collectives:
    config = engine.config
    return device.collectives(machine_store(engine), config.local_rank, config.local_size, config.timeout)


class _FirstGpu:
    """The first GPU that a process sends from gets the pipeline."""

    def __init__(self, engine: Engine, place: torch.device) -> None:
        self.engine, self.place, self.told_of_others = engine, place, False
        device = open_device(place)
        self.pipeline = Pipeline(device, lambda: engine.core, lambda: _connect(engine, device)) if device else None


_lock = threading.Lock()
_first: _FirstGpu | None = None


def _pipeline_for(engine: Engine, place: torch.device) -> Pipeline | None:
    global _first
    with _lock:
        if _first is None or _first.engine is not engine:
            close(failed=False)
            _first = _FirstGpu(engine, place)
        if place == _first.place:
            return _first.pipeline
        if _first.pipeline and not _first.told_of_others:
            _first.told_of_others = True
            logger.warning("this rank's kernels run on %s, so tensors on other GPUs go through the host", _first.place)
        return None


def close(failed: bool) -> None:
    global _first
    first, _first = _first, None
    if first and first.pipeline:
        first.pipeline.close(failed)


def _suits_kernels(tensor: torch.Tensor) -> bool:
    return tensor.dtype in _KINDS and tensor.numel() > 0 and tensor.is_contiguous() and not tensor.is_neg()


def resident(engine: Engine, tensor: torch.Tensor, out: torch.Tensor) -> DeviceTensor | None:
    """As the calling thread's stream will leave it. None if it has to go through the host."""
    if not isinstance(tensor, torch.Tensor) or tensor.device.type != DEVICE_TYPE or not engine.config.gpu_pipeline:
        return None
    tensor, out = check_dense(tensor), check_dense(out)
    alike = (out.device, out.dtype, out.numel()) == (tensor.device, tensor.dtype, tensor.numel())
    if not (alike and _suits_kernels(tensor) and _suits_kernels(out)):
        return None
    if not (pipeline := _pipeline_for(engine, tensor.device)):
        return None
    return DeviceTensor(pipeline, _KINDS[tensor.dtype], buffer_of(tensor), buffer_of(out), pipeline.device.mark())
