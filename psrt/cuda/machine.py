"""The collectives among a machine's GPUs: a reduce-scatter before the exchange, and an all-gather after it.

NCCL needs all of a process's collectives in the same order on every rank, the script's own included. So only the
script's threads call these, at points that every rank passes in the same order.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from psrt import _native
from psrt.compression.arrays import encoded
from psrt.cuda.copies import join
from psrt.cuda.device import Device, Event
from psrt.cuda.pipeline import Share
from psrt.protocol.messages import TensorSpec

SECTION_ELEMENTS = 32 << 20  # bounds the scratch memory in DDP's first step, whose one bucket is the whole model
_ALIGNMENT = 64  # elements. NCCL is much slower on rows that are not multiples of 16 bytes

# torch 2.13 renamed them.
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)

Cut = list[Sequence[torch.Tensor]]  # for each section, views of a buffer in the order of its rows


class _Section(NamedTuple):
    """The tensors of one collective. It has a row for each rank, which holds that rank's share of them and padding."""

    start: int  # in a rank's share of the whole buffer
    width: int
    pick: Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]  # from the runs and the paddings
    counts: list[int]  # of what it picks


def _in_sections(tensors: Sequence[TensorSpec]) -> list[list[TensorSpec]]:
    sections: list[list[TensorSpec]] = []
    room = 0
    for tensor in tensors:
        if (room := room - math.prod(tensor.shape)) < 0 or not sections:
            sections.append([])
            room = SECTION_ELEMENTS - math.prod(tensor.shape)
        sections[-1].append(tensor)
    return sections


class Shares:
    """Which rank reduces which elements of a buffer. They are those that it pushes, and keeps codec state for."""

    def __init__(self, tensors: Sequence[TensorSpec], position: int, members: int) -> None:
        self._runs: list[int] = []  # their lengths, in the buffer's order
        self._paddings: list[int] = []
        self.length, offsets, rows_of_sections = 0, [], []
        for section in _in_sections(tensors):
            rows: list[list[int]] = [[] for _ in range(members)]
            widths = [0] * members
            for tensor in section:
                offsets.append(self.length + widths[position])
                name, length = encoded(tensor.name), math.prod(tensor.shape)
                runs = sorted((_native.local_elements(name, length, rank, members), rank) for rank in range(members))
                for (first, end), rank in runs:
                    if end > first:
                        rows[rank].append(len(self._runs))
                        widths[rank] += end - first
                        self._runs.append(end - first)
            width = math.ceil(max(1, *widths) / _ALIGNMENT) * _ALIGNMENT
            for row, filled in zip(rows, widths, strict=True):
                if filled < width:
                    self._paddings.append(width - filled)
                    row.append(-len(self._paddings))
            rows_of_sections.append((self.length, width, list(itertools.chain(*rows))))
            self.length += width
        self._paddings.reverse()
        self.offsets, counts = np.array(offsets, np.int64), self._runs + self._paddings
        self.sections = [
            _Section(start, width, operator.itemgetter(*order), [counts[index] for index in order])
            for start, width, order in rows_of_sections
        ]

    def cut(self, values: torch.Tensor) -> Cut:
        pieces = *values.split(self._runs), *values.new_empty(sum(self._paddings)).split(self._paddings)
        return [section.pick(pieces) for section in self.sections]


class Machine:
    """Nothing here waits for the device. All work is on one stream, which also owns the memory."""

    def __init__(self, device: Device, group: Any) -> None:
        self._device, self._stream, self.group = device, device.stream(), group
        self.position, self.members = group.rank(), group.size()

    def reduce(self, shares: Shares, cut: Cut) -> tuple[Share, Event]:
        """The mean, in fp32 until it has been divided."""
        like = cut[0][0]
        self._stream.wait(self._device.mark())
        with self._stream.as_current():
            total = like.new_empty(shares.length, dtype=torch.float32)
            for section, pieces in zip(shares.sections, cut, strict=True):
                join(pieces, rows := total.new_empty(self.members * section.width))
                _reduce_scatter(total.narrow(0, section.start, section.width), rows, group=self.group)
            mean = total if like.dtype == total.dtype else like.new_empty(shares.length)
            torch.div(total, self.members, out=mean)
        return Share(mean, shares.offsets), self._stream.record()

    def gather(self, shares: Shares, cut: Cut, share: Share) -> None:
        """Into the buffer that was cut, for the calling thread's current stream."""
        self._stream.wait(self._device.mark())
        with self._stream.as_current():
            for section, pieces in zip(shares.sections, cut, strict=True):
                # If a peer dies now, the gather is aborted, and the optimizer's step may be queued already.
                rows = share.values.new_empty(self.members * section.width).zero_()
                _all_gather(rows, share.values.narrow(0, section.start, section.width), group=self.group)
                torch.split_with_sizes_copy(rows, section.counts, out=list(pieces))
        self._device.follow(self._stream.record())

    def scatter_sum(self, out: torch.Tensor, parts: torch.Tensor) -> None:
        self._in_turn(_reduce_scatter, out, parts)

    def gather_parts(self, out: torch.Tensor, part: torch.Tensor) -> None:
        self._in_turn(_all_gather, out, part)

    def _in_turn(self, collective: Callable[..., object], out: torch.Tensor, source: torch.Tensor) -> None:
        """As if on the calling thread's stream, which owns the memory."""
        self._stream.wait(self._device.mark())
        with self._stream.as_current():
            collective(out, source, group=self.group)
        self._device.follow(self._stream.record())

    def close(self, failed: bool) -> None:
        """Unless the job has failed, NCCL waits for the machine's other ranks, however long they take."""
        self.group.abort() if failed else self.group.shutdown()
