"""The norms of tensors that lie end to end in one buffer, with the same bits on all CPUs, or on all GPUs."""

import numpy as np
import torch

from psrt import _native
from psrt.compression.noise import Numbers
from psrt.torch import _compat
from psrt.torch._runtime.buffers import bytes_of

_GPU_ALIGNMENT = 32  # bytes. A GPU's order of summing depends on it, and ranks may lay their tensors out differently


class BufferNorms:
    """As the buffer is now. Only `read` waits for a GPU."""

    def __init__(self, buffer: torch.Tensor, lengths: list[int]) -> None:
        buffer, self._on_host, self._on_device = buffer.detach(), list[float](), None
        if buffer.is_cpu:
            self._on_host = _native.squared_norms(bytes_of(buffer.float()), lengths)
            return
        parts, starts = list(buffer.split(lengths)), np.cumsum(lengths) - lengths
        for index in np.flatnonzero((buffer.data_ptr() + starts * buffer.element_size()) % _GPU_ALIGNMENT):
            parts[index] = parts[index].clone()
        self._on_device = _compat.norms(parts)

    @staticmethod
    def read(many: "list[BufferNorms]") -> Numbers:
        """End to end."""
        if waiting := [one for one in many if one._on_device is not None]:
            norms = [one._on_device for one in waiting if one._on_device is not None]
            joined = torch.cat([each.to(norms[0].device) for each in norms]).cpu().double().square()
            for one, part in zip(waiting, joined.split(list(map(len, norms))), strict=True):
                one._on_host, one._on_device = part.tolist(), None
        return np.concatenate([[], *(one._on_host for one in many)])
