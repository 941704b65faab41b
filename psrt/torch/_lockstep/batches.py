"""Gradients that lie end to end in one buffer, and the way that the buffer takes to the engine and back."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from psrt.compression.noise import is_noisy, noise_table
from psrt.cuda.machine import Cut, Machine, Shares
from psrt.protocol.messages import TensorSpec
from psrt.torch._c10d.collectives import Group
from psrt.torch._c10d.replicas import SameMachine
from psrt.torch._c10d.shares import neighbours_of
from psrt.torch._runtime import residents
from psrt.torch._runtime.buffers import bytes_of, on_host, write_back
from psrt.torch._runtime.kept_steps import KeptSteps
from psrt.torch._runtime.kernel_status import say_once
from psrt.worker.engine import Engine
from psrt.worker.operation import TensorList
from psrt.worker.resident import Resident

SHARED_GPU = "ranks of one machine share a GPU, which NCCL refuses, so their gradients meet on the host"
_BATCHES, _MOST_BYTES = 16, 25 << 20


def batch_bytes(model_bytes: int, least: int) -> int:
    """Small enough that most gradients leave during backward. Batches have no bearing on message sizes."""
    return min(max(model_bytes // _BATCHES, least), _MOST_BYTES)


def fills_machine(group: Group) -> bool:
    """Whether it has all of this machine's ranks, and they are several."""
    engine = group.engine
    return 1 < engine.config.local_size == len(neighbours_of(group, engine.rank))


def machine_for(group: Group, prefix: str, place: torch.device) -> Machine | None:
    """Every rank of the group calls it at the same point. None unless each of this machine's has a GPU of its own."""
    if not fills_machine(group):
        return None
    engine, neighbours = group.engine, SameMachine(group.engine, group.timeout)
    accelerator, own = residents.accelerator_for(engine, place), [0] * engine.config.local_size
    own[engine.config.local_rank] = 1 + accelerator.device.identity if accelerator else 0
    vote = neighbours.vote(f"{prefix}/(GPUs){neighbours.series}", own)
    if accelerator is None or not all(identities := vote.wait()):
        return None
    if len(set(identities)) < len(identities):
        say_once(engine, SHARED_GPU)
        return None
    return accelerator.join_machine(group.timeout or 0.0)


class Route(NamedTuple):
    memory: memoryview | Resident
    values: torch.Tensor  # which hold the gradients now, and the means once they have arrived and been gathered
    deliver: Callable[[], object] | None = None  # for after they have arrived
    gathers: bool = False  # so `deliver` is a collective


class Batch:
    """What would take Python a look at each tensor, and holds from step to step."""

    def __init__(
        self, form: tuple[object, ...], ids: tuple[int, ...], specs: Sequence[TensorSpec], kept_steps: KeptSteps
    ) -> None:
        self.form, self.ids, self.specs, self.tensors = form, ids, specs, TensorList(specs)
        self.slots = kept_steps.slots(tensor.name for tensor in specs)
        self.lengths = [math.prod(tensor.shape) for tensor in specs]
        self.noise = noise_table([tensor.codec for tensor in specs], [tensor.shape for tensor in specs])
        self.is_noisy = any(is_noisy(tensor.codec) for tensor in specs)
        self.is_real = not specs[0].dtype.startswith("complex")
        self._codecs = frozenset((tensor.codec, tensor.dtype) for tensor in specs)
        self._is_exact = all(tensor.codec == "none" for tensor in specs)
        self._shares: Shares | None = None
        self._kept_cut: tuple[int, Cut] | None = None  # with the address of its buffer

    def route(self, engine: Engine, buffer: torch.Tensor, machine: Machine | None, is_reused: bool) -> Route:
        """With a `machine`, this is a collective. A buffer that `is_reused` comes again in the next step."""
        accelerator = residents.accelerator_for(engine, buffer.device)
        if accelerator is None or not residents.can_stay(buffer) or not self.is_real:
            host = on_host(buffer)
            return Route(bytes_of(host), host, None if buffer.is_cpu else lambda: write_back(host, buffer))
        has_kernels = not self._is_exact and accelerator.kernels.allows(self._codecs)
        if machine is None:
            return Route(accelerator.hold(buffer, buffer, has_kernels), buffer)
        shares = self._shares = self._shares or Shares(self.specs, machine.position, machine.members)
        is_kept = self._kept_cut is not None and self._kept_cut[0] == buffer.data_ptr()
        cut = self._kept_cut[1] if self._kept_cut and is_kept else shares.cut(buffer.detach())
        self._kept_cut = (buffer.data_ptr(), cut) if is_reused else None
        reduced = machine.reduce(shares, cut)
        resident = accelerator.hold(buffer, buffer, has_kernels, reduced)
        return Route(resident, buffer, lambda: machine.gather(shares, cut, reduced[0]), gathers=True)
