"""The reduction among a machine's ranks, through a backend of torch.distributed."""

from typing import Any

import torch

from psrt.cuda.device import Buffer


class BackendCollectives:
    """On torch's current stream. `Work.wait` makes that stream wait for NCCL's, and does not block the host."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend

    def reduce_scatter(self, rows: torch.Tensor, out: torch.Tensor) -> None:
        self._backend.reduce_scatter_single(out.view(torch.float32), rows.view(torch.float32)).wait()

    def all_gather(self, row: torch.Tensor, out: torch.Tensor) -> None:
        self._backend.all_gather_single(out, row).wait()

    def close(self, abort: bool) -> None:
        if abort:
            self._backend.abort()
        else:
            self._backend.shutdown()


def buffer_of(tensor: torch.Tensor) -> Buffer:
    """The memory of a contiguous tensor, which it keeps even if the tensor is given other data."""
    return Buffer(tensor.detach(), tensor.data_ptr(), tensor.nbytes)
